from redraft import Job, Policy, Score
from redraft.llm.gateway import Gateway


def scoring(*scores, name="scored", **policy):
    """A job whose attempts get these scores. Its `calls` lists the attempts that it generated."""

    async def generate(input, ctx) -> str:
        job.calls.append(ctx.attempt)
        return f"draft {len(job.calls)}"

    async def grade(input, draft, ctx):
        return Score(scores[ctx.attempt - 1], f"feedback {ctx.attempt}")

    job = Job(generate, name=name, policy=Policy(**policy))
    job.scorer(grade)
    job.calls = []
    return job


def failing(times, error=ValueError, then="fine"):
    """A function that raises the first few times. Its `calls` counts them all."""

    async def function(*args):
        function.calls += 1
        if function.calls <= times:
            raise error if isinstance(error, BaseException) else error("broken")
        return then

    function.calls = 0
    return function


def turns(request):
    return [(message.role, message.content) for message in request.messages]


def state(result):
    return result.status, result.reason


def use_real_models(harness):
    """Has a harness call its models as a worker does, in place of the scripted one."""
    harness.model = Gateway(harness.settings)
