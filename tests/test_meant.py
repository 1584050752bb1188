import pytest

from tests.meant import read_cases, run


@pytest.mark.parametrize("name", ["meant", "histories", "slips"])
async def test_what_the_model_means_arrives(shared, name):
    results = {case["id"]: wrong async for case, wrong in run(read_cases(shared / "cases" / f"{name}.jsonl"))}
    assert results and {name: wrong for name, wrong in results.items() if wrong} == {}


async def test_the_runner_notices_a_changed_answer():
    request = {"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"choice": ["yes"]}}
    case = {
        "family": "generic",
        "request": request,
        "model_writes": "no",
        "expect": {"content": "no", "unmasked": True},
    }
    ((_, wrong),) = [result async for result in run([case])]
    assert wrong[:2] == ["whole: content 'yes'", "whole: a mask refused 'no'"]
