"""The pool's rules, called directly."""

import asyncio
import subprocess
import sys

import pytest

from raytrain_neuro.cluster.pool import WorkerPool
from raytrain_neuro.runs.records import TrialRecord, TrialUpdate

DIED = "its worker died, perhaps for lack of memory"


def in_a_loop(test):
    return lambda: asyncio.run(asyncio.wait_for(test(), 60))


async def pool_with(groups, trials):
    pool = WorkerPool()
    for name in groups:
        await pool.register(name, ready=True, node="node", gpus=["ab".count(name)])
    results = [await ask(pool, number) for number in range(trials)]
    return pool, results


async def ask(pool, number):
    await pool.add(str(number), number, None, None)
    result = asyncio.create_task(pool.train(str(number), {"train.base_lr": number}, b"handle"))
    await asyncio.sleep(0)
    return result


def checkpoint(steps):
    return TrialUpdate(TrialRecord(number=0, params={}, steps=steps), files={f"state-{steps}": b"%d" % steps})


@in_a_loop
async def test_another_group_takes_over_from_the_newest_checkpoint_and_the_old_one_is_ignored():
    pool, (result,) = await pool_with("ab", 1)
    await pool.report("a", checkpoint(4))
    await pool.retire("a", "a worker was silent")
    await pool.report("a", checkpoint(8), {"status": "completed"})
    order = await pool.next_order("b", 0, False)
    assert (order.start.params, order.state) == ({"train.base_lr": 0}, b"4") and not result.done()
    assert len((await pool.poll([]))[0]) == 1 and await pool.next_order("a", 1, True) is None


@in_a_loop
async def test_only_losses_at_the_same_place_fail_a_trial():
    pool, (result,) = await pool_with("abcde", 1)
    for name, steps in zip("abcde", (1, 2, 3, 3, 3), strict=True):
        assert not result.done()
        await pool.report(name, checkpoint(steps))
        await pool.retire(name, DIED)
    assert await result == {"status": "failed", "cause": f"{DIED} (3 times in a row)"}


@in_a_loop
async def test_a_trial_that_lacked_memory_in_company_is_tried_again_alone():
    pool, (first, second) = await pool_with("ab", 2)
    failure = {"status": "failed", "cause": "out of memory"}
    await pool.report("a", None, failure)
    await ask(pool, 2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pool.next_order("a", 1, False), 0.05)
    await pool.report("b", None, {"status": "completed"})
    await second
    await pool.release("1")
    assert (await pool.next_order("a", 1, False)).start.number == 0
    assert not (await pool.next_order("b", 1, True)).turn
    await pool.report("a", None, failure)
    assert await first == failure
    await pool.release("0")
    assert (await pool.next_order("a", 2, False)).start.number == 2


@in_a_loop
async def test_only_groups_without_a_trial_are_retired_and_a_starting_one_first():
    pool, _ = await pool_with("abc", 1)
    for kept, retired in ((3, "d"), (0, "bcd")):
        await pool.retire_idle(list("abcd"), kept)
        assert "".join(name for name, status in (await pool.poll(list("abcd")))[1].items() if status.cause) == retired


@in_a_loop
async def test_only_one_gpu_is_emptied_for_a_trial_that_lacked_its_memory():
    pool, _ = await pool_with("abcd", 4)
    await pool.report("a", None, {"status": "failed", "cause": "out of memory: CUBLAS_STATUS_ALLOC_FAILED"})
    await pool.report("c", None, {"status": "completed"})
    await pool.release("2")
    await ask(pool, 4)
    assert (await pool.next_order("c", 1, False)).start.number == 4
    await ask(pool, 5)
    await pool.report("b", None, {"status": "completed"})
    await pool.release("1")
    assert (await pool.next_order("a", 1, False)).start.number == 0
    assert not (await pool.next_order("b", 1, True)).turn


@in_a_loop
async def test_a_trial_that_had_its_gpu_to_itself_gets_no_second_try():
    pool, (first, _) = await pool_with("ac", 2)
    await pool.report("a", None, failure := {"status": "failed", "cause": "out of memory: CUDA out of memory"})
    assert await first == failure


def test_its_process_needs_no_torch():
    code = "import sys, raytrain_neuro.cluster.pool; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
