"""Takes a lesson in the terminal: `python -m producers.lesson NAME`. Stop, and go on any day."""

import sys

from redraft import Client

LESSON = {
    "concepts": {
        "Fractions": ["what the denominator counts", "when two fractions are equal"],
        "Percentages": ["a percentage is a fraction of 100"],
    }
}


def main(student: str) -> None:
    with Client() as client:
        session = client.submit("tutor", LESSON, key=student)
        while question := session.wait().question:
            client.answer(session.id, question.id, input(f"\n{question.text}\n> "), by=student)
        result = session.get()
    for step in result.plan.steps if result.plan else ():
        print(f"{step.text}: {step.state}")
    print(f"The lesson is over: {result.error or result.status}.")


if __name__ == "__main__":
    main(sys.argv[1])
