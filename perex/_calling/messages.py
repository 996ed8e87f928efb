"""What to tell a user whose function is refused: the line, the cause and the remedy."""

from perex._analysis.independence.facts import Fault
from perex._graphs.graph import Step

_WAYS_OUT = (
    "An example then has no gradient of its own. Use a layer that treats examples separately (GroupNorm, LayerNorm, "
    "or BatchNorm with running averages), compute batch statistics of the data before the call, or write the "
    "mixing as a collective and pass axis_name, as in nn.BatchNorm(axis_name='batch'). For a loss with in-batch "
    "negatives and sparse tables, use perex.sparse_grad."
)
LABELS = (
    "Labels or other per-example data that are closed over or passed by keyword are shared by all examples: "
    "pass them as positional arguments."
)
ONE_EXAMPLE = "If the function is written for one example with no batch axis, pass keep_batch_dim=False."

_MESSAGES = {
    "mixes": "The function mixes examples: {} pools over the batch, and the result is more than a sum that ends the "
    "loss: it flows back into each example, or is not a sum at all. " + _WAYS_OUT,
    "statistic": "The function mixes examples: {} is not linear in statistics of the whole batch. Take them for "
    "each example, as with a mean over its own tokens, and average the result. Otherwise: " + _WAYS_OUT,
    "pairs": "The function mixes examples: {} computes a value for every pair of them. If that is an accidental "
    "broadcast, such as [B, 1] with [B], fix the shapes. Otherwise: " + _WAYS_OUT,
    "reorders": "The function mixes examples: {} moves values between them, along the batch axis or one that it was "
    "flattened into. " + _WAYS_OUT + " " + ONE_EXAMPLE,
    "picks": "The function mixes examples: {} picks some of them from the batch by their place, so they are not all "
    f"treated alike. To leave examples out, pass example_mask=. {LABELS} {ONE_EXAMPLE}",
    "place": "{} combines the examples with a shared array that differs along the batch axis, so that each is treated "
    "by its place in the batch. Alone, every example is at place 0. Pass that array with the batch, or for padding, "
    "pass example_mask=. " + LABELS,
    "labels": "{} broadcasts one example against an array with an entry for each example. " + LABELS + " If the array "
    "only happens to be as long as the batch, give it a leading axis of size 1.",
    "random": "{} draws random numbers from a key that perex cannot split, so all examples would share one dropout "
    "mask. Pass the key as an argument, as in loss(params, x, y, key=jax.random.key(0)), rather than closing over it.",
    "size": "{} uses the size of the batch for more than scaling the loss. perex runs the function on batches of one, "
    "where that gives another result. Pass the number by keyword instead of taking it from a shape.",
    "scales": "{} adds terms that are scaled differently by the batch, such as a sum over examples and a mean, or "
    "means over different counts of tokens. Alone, an example would weigh them otherwise than in the batch. Reduce all "
    "terms in the same way, or return one loss for each example, with each term normalised within the example.",
    "weights": "{} divides by the sum of weights that are one number for each example. In a batch of one they cancel, "
    "so every weight would be lost. Normalise the weights before the call and return (weights * losses).mean(), or "
    "leave them out and pass weights= to perex.stats.mean or moments. For a mask, pass example_mask=.",
    "opaque": "perex cannot see whether `{name}` at {} keeps the examples apart. If it does, pass "
    "assume_independent=True. Or write the function for one example, and pass keep_batch_dim=False.",
    "branch": "The function takes other steps for a batch of one, which is how perex runs it: {} is reached for some "
    "batch sizes only. Remove the branch on the batch's size, or write the function for one example and pass "
    "keep_batch_dim=False.",
    "squeeze": "The .squeeze() at {} also drops the batch axis of a batch of one, which is how perex runs the "
    "function, and later steps then act on other axes. Name the axis to drop, as in .squeeze(-1).",
}


def refusal(fault: Fault) -> ValueError:
    step = fault.step
    return ValueError(
        _MESSAGES[fault.cause].format(step.where() if step else "its result", name=step and step.primitive.name)
    )


def collective_refusal(step: Step, axes: str) -> ValueError:
    return ValueError(
        f"The function mixes examples: `{step.primitive.name}` at {step.where()} is a collective over the axis {axes}. "
        "perex runs each device's examples one by one, so it would pair examples from different devices. What works:\n"
        "- For a pmean or psum of the loss, or of a count: return this device's own loss, and psum the transform's "
        "result, or give perex.optim.private the axis as axis_name.\n"
        "- For sharded weights (FSDP): all_gather them before the transform, and psum_scatter its result.\n"
        "- For tensor parallelism, or any of these: call the transform under jax.jit on sharded arrays, outside "
        "shard_map, and XLA adds the collectives."
    )
