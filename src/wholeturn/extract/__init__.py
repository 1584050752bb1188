"""One schema over a whole file or folder, in a way that survives being killed.

inputs.py     a file or folder -> items, each a prompt or an error of its own
tables.py     CSV -> rows of cells; sheets.py does the same for a workbook
layout.py     those rows; headers.py and totals.py tell the records among them from the rest
records.py    rows, JSON, JSON Lines and Parquet -> records
documents.py  a file -> text and images, with the help of pdf.py and html.py
reader.py     runs those parsers in a process with limits
running.py    items -> results
places.py     where in its input each value stands
remote.py     a running server, in the place of a loaded model
rows.py       a result as a row of JSON Lines, of CSV or of a workbook
results.py    which rows are still to do, and when an earlier run's may be kept
outputs.py    the output file, which changes only by growing or by being replaced whole
              workbook_output.py is that for `.xlsx`
journal.py    the `.job` file: which inputs are done, and what was written
version_1.py  a `.job` file of version 1 -> a journal
"""
