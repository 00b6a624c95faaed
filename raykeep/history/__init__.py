"""Takes a run back to a snapshot, for whatever reason, and finds what a launch goes on from.

1. `request.py`: the user, the guard against divergence or a failed recovery asks to go back.
2. `rollback.py`: whoever next takes the folder's lock carries out a request of the first two kinds,
   and sets the later history aside.
3. `resume_point.py`: a launch chooses the mark, or after a failed recovery a snapshot.
4. `truncation.py`: what came later is dropped, and the request with it. A resume does that only
   once every actor has recovered.
"""
