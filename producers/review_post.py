"""Reviews a post: `python -m producers.review_post FILE`. Edit the file and run it again."""

import sys
from pathlib import Path

from redraft import Client

BRIEF = {
    "topic": "descaling a kettle",
    "audience": "first-time owners",
    "must_mention": ["vinegar"],
}


def main(post: Path) -> None:
    with Client() as client:
        result = client.review(
            "post_review", post.read_text("utf-8"), key=str(post.resolve()), input=BRIEF
        )
    print(f"Attempt {len(result.attempts)}: {result.status}, best score {result.score}.")
    if result.can_retry:
        print(f"Change this, then run again:\n{result.feedback}")
    elif result.reason == "review":
        print("It is out of attempts, and waits for an editor in `redraft inbox`.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
