from raykeep.rules.restart_policy import Death, GiveUp, Restart, after_death, streak_after


def decisions(*deaths, max_restarts=-1):
    streak, made = [], []
    for restarts, death in enumerate(deaths):
        streak = streak_after(death, streak)
        made.append(after_death(death, streak, restarts, max_restarts))
    return made


def death(call=None, finished=0, ready=1.0, is_final=False):
    return Death(call, finished, ready, is_final)


def test_deaths_without_progress_back_off_and_then_end():
    *restarts, last = decisions(*[death()] * 8)
    assert [restart.delay for restart in restarts] == [0, 0.25, 0.5, 1, 2, 4, 8]
    assert last == GiveUp("it died 8 times in a row without finishing a call")


def test_progress_or_a_long_quiet_life_wipes_the_slate():
    busy = [death(f"call/{n}", finished=1) for n in range(20)]
    assert set(decisions(*busy, *[death(ready=3600)] * 20)) == {Restart(0)}


def test_a_deadly_call_is_given_up_even_while_other_calls_finish():
    made = decisions(*[death("call/1", finished=5)] * 3)
    assert made == [Restart(0), Restart(0.25), GiveUp("it died 3 times in the same call")]


def test_the_users_limit_and_a_final_error_end_it():
    limited = decisions(*[death(finished=1)] * 2, max_restarts=1)
    assert limited == [Restart(0), GiveUp("max_restarts is 1")]
    assert isinstance(decisions(death(is_final=True))[0], GiveUp)
