"""`with_words.py NAME COMMAND...` runs the command with the words of the variable NAME added.

Quotes group words and a backslash joins lines, as in a shell, but `$` and backticks stay text.
"""

import glob
import os
import shlex
import sys

name, *command = sys.argv[1:]
try:
    words = shlex.split(os.environ.get(name, "").replace("\\\n", ""))
except ValueError as error:
    print(f"error: {name} cannot be split into words: {error}. Check its quotes.", file=sys.stderr)
    sys.exit(2)
words = [os.path.expanduser(word) if word.startswith("~/") else word for word in words]
if name == "RUNS":
    words = [path for word in words for path in sorted(glob.glob(word)) or [word]]
os.execvp(command[0], command + words)
