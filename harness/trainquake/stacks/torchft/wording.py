"""torchft's own anomalies as sentences. `judge/wording.py` says what each may use."""

SENTENCES = {
    # quorum-continuity
    "never committed": "{who} never committed a step, of {steps:,}: it was in {quorums}",
    "stopped committing": "{who} committed nothing after step {last}, while the others did",
    "left waiting": "{who} was left waiting for a quorum for step {wanted}, when the others had finished",
    "left behind": "{who} is alive, but the others went on without it for {away}: {how}",
    "stall": "{stall}, over the limit of {budget}{details}",
    "livelock": (
        "{stall}, over the limit of {budget}: livelock: {who} is cut from its peers but still reaches the"
        " lighthouse, so nobody was evicted, and {quorums} committed nothing"
    ),
    "began again": "{who} began again at step {resumed}, {lost}",
    "went back": "the job went back from step {held} to step {resumed}{since}",
    "forked lineage": (
        "the lineage forked: {who} committed {span} apart, and rejoined at step {rejoined} without healing"
    ),
    "lost progress": "committed progress was lost: {span}, committed by {who}",
    "no replica left": "no replica was left after step {last}",
    "too few replicas": "step {step} was committed with {size}, below {key} = {floor}{since} ({count})",
    # peer-heal
    "no heal": "{who} went on from step {own} while a peer held step {held}, without healing",
    "not healed": "{heal}, but {what} differs from the donor's{why}",
    "learning rate after a heal": (
        "{heal}, but at step {step} its learning rate left the donor's ({rates}): is {what} in the"
        " state dict?"
    ),
}
