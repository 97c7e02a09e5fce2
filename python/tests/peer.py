"""Another process, which runs the statements that a test sends it."""

import ast
import contextlib
import os
import pickle
import subprocess
import sys
import textwrap
import traceback


class Peer:
    """Its names last from one call to the next."""

    def __init__(self, launcher=(), environment=None):
        command = [*launcher, sys.executable, __file__]
        environment = os.environ | (environment or {})
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def start(self, code, **values):
        pickle.dump((textwrap.dedent(code).strip(), values), self.process.stdin)
        self.process.stdin.flush()

    def result(self):
        succeeded, result = pickle.load(self.process.stdout)
        assert succeeded, result
        return result

    def __call__(self, code, **values):
        """Returns the value of the last line, if that is an expression."""
        self.start(code, **values)
        return self.result()


def _serve():
    names, answers = {}, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        code, values = pickle.load(sys.stdin.buffer)
        names.update(values)
        try:
            tree = ast.parse(code)
            last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else ast.parse("None").body[0]
            exec(compile(tree, "<peer>", "exec"), names)
            answer = True, eval(compile(ast.Expression(last.value), "<peer>", "eval"), names)
        except Exception:
            answer = False, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
