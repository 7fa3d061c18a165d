"""One of several models goes wrong. The real service runs on a simulated clock, with no gRPC."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest

from quadtone.api.errors import ServiceError, Unavailable
from quadtone.gateway.keys import Caller
from quadtone.gateway.loras.index import LoraIndex
from quadtone.gateway.loras.matching import SHARED, Entry
from quadtone.gateway.scheduling import fleet
from support.fake_stage import INFO
from support.serving import fake_model
from support.simulated_world import World, run_simulated

A = fake_model("a")
B = fake_model("b")
POOLS = {"encode": 1, "denoise": 1, "decode": 1}
HOUR = 3600


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Run a scenario, and fail if it has not ended after a simulated hour."""
    monkeypatch.setattr("gc.collect", lambda: 0)  # a failed load calls it, and it is slow

    @asynccontextmanager
    async def started(models, pools, settings):
        world = World(models, **settings)
        monkeypatch.setattr(fleet, "StageLink", lambda address, secret: world.workers[address])
        world.service.snapshots.open(tmp_path, set())
        world.service.loras.open(tmp_path)
        for pool, size in pools.items():
            for _ in range(size):
                world.add(pool)
        async with asyncio.timeout(HOUR), asyncio.TaskGroup() as group:
            tasks = [group.create_task(world.control())]
            tasks.append(group.create_task(world.service.upkeep.run()))
            await world.until(lambda: len(world.service.fleet.warm) == len(world.workers))
            await world.until(lambda: world.has_served)
            yield world
            for task in tasks:
                task.cancel()

    def simulate(scenario, models=(A, B), pools=POOLS, **settings):
        async def main():
            async with started(models, pools, settings) as world:
                await scenario(world)

        run_simulated(main())

    return simulate


def test_a_model_that_fails_on_shared_weights_is_refused_and_the_others_are_not_blamed(simulate):
    async def scenario(world):
        world.faults["b", "encode"] = "bad"
        with pytest.raises(Unavailable, match="model b could not load: its files are bad"):
            await world.generate("b")
        await world.generate("a")
        assert world.states() == {"a": "loaded", "b": "failed"}
        assert "model b" not in str(world.service.info(Caller(models=frozenset("a"))))

    simulate(scenario)


def test_a_model_that_cannot_come_back_from_host_memory_is_refused_for_a_time(simulate):
    async def scenario(world):
        await world.generate("b")
        world.faults["a", "denoise"] = "bad"
        with pytest.raises(Unavailable, match="model a could not load"):
            await world.generate("a")
        world.faults.clear()
        await asyncio.sleep(60)
        await world.generate("a")
        assert world.states()["a"] == "loaded"

    simulate(scenario)


def test_a_model_whose_files_are_gone_runs_from_host_memory_if_it_may_have_the_replica(simulate):
    async def scenario(world):
        await world.generate("b")
        await world.generate("a")
        world.faults["b", "denoise"] = "missing"
        world.add("denoise")
        await world.until(lambda: len(world.service.fleet.warm) == 4)
        await asyncio.gather(*(world.generate("b") for _ in range(6)))

        # The one replica that holds b is now kept for a.
        holder, other = world.service.fleet.of_pool("denoise")
        await world.service.router.load(holder.replica, world.service.models.named[0])
        await world.service.router.unload(other.replica, other.held_parts)
        world.service.changes.start([replace(A, min_replicas=1), B])
        await world.until(lambda: world.service.models.reserved)
        with pytest.raises(Unavailable, match="its files are gone"):
            await world.generate("b")

    simulate(scenario)


@pytest.mark.parametrize("stage", ["encode", "denoise"])
@pytest.mark.parametrize("fault", ["bad", "kills in load", "kills in run"])
def test_a_new_model_that_fails_or_kills_its_worker_ends_its_change(simulate, fault, stage):
    async def scenario(world):
        world.faults["b", stage] = fault
        world.service.changes.start([A, B])
        await world.until(lambda: world.service.changes.failure)
        await world.generate("a")
        assert list(world.states()) == ["a"]

    simulate(scenario, models=[A])


def test_a_kept_model_that_kills_each_worker_is_tried_ever_less_often(simulate):
    async def scenario(world):
        world.faults["b", "denoise"] = "kills in load"
        for worker in world.alive("denoise"):
            worker.die()
        await asyncio.sleep(600)
        assert world.states()["b"] == "failed"
        assert world.deaths < 15
        await world.generate("a")

    simulate(scenario, [A, replace(B, min_replicas=1)], POOLS | {"denoise": 2})


def test_workers_that_are_lost_together_while_they_load_fail_no_request(simulate):
    async def scenario(world):
        requests = asyncio.gather(*(world.generate("c") for _ in range(3)))
        world.faults["c", "denoise"] = "kills in load"
        await world.until(lambda: world.deaths == 3)
        world.faults.clear()
        await requests

    models = [A, fake_model("c", min_replicas=0)]
    simulate(scenario, models, POOLS | {"encode": 3, "denoise": 3})


def test_a_new_decoder_does_not_wait_for_a_pool_that_has_no_replica(simulate):
    async def scenario(world):
        [wide] = world.alive("denoise-tp2")
        wide.die()
        wide.pool = None  # there is no room for a replacement
        world.alive("decode")[0].die()
        await asyncio.sleep(60)
        await world.generate("a")

    simulate(scenario, [fake_model("wide", pool="denoise-tp2"), A], POOLS | {"denoise-tp2": 1})


def test_a_replica_that_warms_up_does_not_count_towards_a_models_most(simulate):
    async def scenario(world):
        new = world.add("denoise")
        answer = asyncio.Event()
        switch = new.switch

        async def slow_switch(request, on_load):
            if request.spec:
                await answer.wait()
            return await switch(request, on_load)

        new.switch = slow_switch
        await asyncio.sleep(60)
        await world.generate("a")
        answer.set()

    simulate(scenario, [replace(A, max_replicas=1)])


def test_an_unexpected_error_ends_a_change_and_a_limited_admin_is_not_told_of_it(simulate):
    async def scenario(world):
        service = world.service
        service.loras.follow_models = None
        service.changes.start([A, B])
        await world.until(lambda: service.changes.failure)
        assert "not applied" in service.info(Caller(admin=True)).notices[0]
        assert not service.info(Caller(admin=True, models=frozenset("a"))).notices

    simulate(scenario, models=[A])


def test_adapters_stay_with_their_model_when_the_config_gains_or_loses_its_list(tmp_path):
    def restarted_with(*models):
        index = LoraIndex()
        index.open(tmp_path)
        index.follow_models(models)
        return index

    b_alone = fake_model("b", info=replace(INFO, name="b"), is_listed=False)
    restarted_with(A, B).set_entry(B, SHARED, "first", Entry("1"))
    restarted_with(b_alone).set_entry(b_alone, SHARED, "second", Entry("2"))
    for models in ((A, B), (B, A), (A,), (A, B)):
        index = restarted_with(*models)
        assert not index.entries(A, SHARED)
        if B in models:
            assert set(index.entries(B, SHARED)) == {"first", "second"}


@pytest.mark.parametrize("seed", range(2))
def test_random_requests_faults_and_changes_all_end_and_leave_nothing_behind(simulate, seed):
    rng = random.Random(seed)
    outcomes = Counter()

    def some_models():
        limits = [{"min_replicas": 1}, {"min_replicas": 0}, {"max_replicas": 1}, {}]
        rng.shuffle(limits)
        names = rng.sample("abcde", rng.randint(1, 4))
        return [fake_model(name, name + rng.choice("12"), **limits.pop()) for name in names]

    async def call(world):
        name = rng.choice(world.service.models.named).name
        priority = rng.choice(["high", "normal", "low"])
        with suppress(ServiceError, TimeoutError):
            async with asyncio.timeout(rng.choice([None, None, rng.uniform(0, 10)])):
                await world.generate(name, priority, key=rng.choice("xy"))
                outcomes["done"] += 1

    async def scenario(world):
        service = world.service
        calls = []
        for _ in range(100):
            await asyncio.sleep(rng.expovariate(0.5))
            calls.append(asyncio.create_task(call(world)))
            chance = rng.random()
            if chance < 0.05:
                rng.choice(list(world.workers.values())).die()
            elif chance < 0.15:
                service.changes.start(some_models())
            elif chance < 0.25:
                victim = (rng.choice(service.models.named).served.id, rng.choice(INFO.stages))
                world.faults = {victim: rng.choice(["bad", "missing", "kills in load", None])}
        await asyncio.gather(*calls)
        await world.until(lambda: not service.changes.notice)
        world.faults = {}
        await asyncio.sleep(400)

        assert outcomes["done"]
        assert not service.scheduler.leases
        assert not service.scheduler.admission.queues
        assert list(service.models) == service.models.named
        assert not any(model.users for model in service.models)
        handles = service.fleet.handles.values()
        assert all(each.is_warm and not each.is_leased and not each.next_part for each in handles)
        assert all(service.models.with_part(part) for each in handles for part in each.held_parts)
        for (_, part), count in service.models.reserved.items():
            assert sum(each.loaded_part == part for each in handles) >= count
        for model in service.models.named:
            await world.generate(model.name)

    simulate(scenario, some_models(), POOLS | {"denoise": 2})
