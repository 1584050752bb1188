"""JSON Schema, by job.

read/      any draft -> a graph of five kinds of node -> shapes, each a set of values of one JSON type
compile/   shapes -> a normal form -> a grammar
complete/  a partial instance, and short ways to end it
validate/  whether a value is valid, and where it went wrong
track/     the value that a model is writing, followed a piece at a time
"""
