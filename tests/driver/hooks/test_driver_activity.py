"""What the driver itself does, as the watch on stalls sees it."""

import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import ray
from ray.actor import ActorHandle

from raykeep.driver.actors.ray_actors import RayActors
from raykeep.driver.hooks.driver_activity import DriverActivity
from tests.support.faults import wait_for


def handle_of(module):
    cls = ray.remote(type("Actor", (), {"__module__": module}))
    descriptor = cls.__ray_metadata__.actor_creation_function_descriptor
    return SimpleNamespace(_ray_actor_creation_function_descriptor=descriptor)


def test_only_a_new_call_of_a_plain_actor_is_the_drivers_progress(monkeypatch):
    monkeypatch.setattr(ActorHandle, "_actor_method_call", lambda *_, **__: None)
    driver, plain, kept = DriverActivity((), 60), handle_of("mine"), handle_of(RayActors.__module__)

    def quiet_after(handle, *arguments):
        ActorHandle._actor_method_call(handle, "method", args=arguments, kwargs={})
        driver.sample(1.0)
        return driver.quiet.seconds

    with driver.watching_its_calls():
        assert [quiet_after(plain, 1) for _ in range(3)] == [0, 0, 1]
        assert quiet_after(kept, b"each message has its own number") == 2
        assert quiet_after(plain, 2) == 0


@contextmanager
def on_a_thread(job):
    rays = [each.pid for each in psutil.Process().children()]  # of the lane's cluster, if it runs
    driver, done = DriverActivity(rays, 3), threading.Event()
    driver.thread = threading.Thread(target=job, args=[done])
    driver.thread.start()
    try:
        yield driver
    finally:
        done.set()
        driver.thread.join()


def test_a_wait_with_a_timeout_still_counts_just_after_it_has_ended():
    with on_a_thread(lambda done: done.wait(600)) as driver:
        wait_for(lambda: driver.timeout() == 600, "the wait")
        for _ in range(5):
            driver.sample(100.0)
    driver.sample(1.0)
    assert driver.timeout() == 500
    driver.advance()
    driver.sample(1.0)
    assert driver.timeout() == 0


def test_a_thread_that_computes_is_work():
    def compute(done):
        while not done.is_set():
            sum(range(1000))

    def is_found_working():
        began = time.process_time()
        wait_for(lambda: time.process_time() - began > 0.15, "some work")
        driver.sample(1.0)
        return driver.work.idle.seconds == 0

    with on_a_thread(compute) as driver:
        assert [is_found_working() for _ in range(7)][-2:] == [True, True]
