#!/bin/bash
# watch.sh COMMAND...
# Runs a command, passes its output on line by line, and stops the command if it prints nothing for ten minutes.
# Unlike a limit on a whole suite, this limit still fits when tests are added or the machine is slow.
set -u
limit=${LANGBOX_TEST_SILENCE:-600}
pipe=$(mktemp -u) && mkfifo "$pipe" || exit
set -m # gives the command a process group
"$@" </dev/null &>"$pipe" &
job=$!
set +m
exec <"$pipe"
rm "$pipe"
trap 'kill -- -$job' INT TERM HUP

while true; do
	IFS= read -r -t "$limit" line
	status=$?
	((status == 0)) || break
	printf '%s\n' "$line"
done
printf %s "$line"
if ((status > 128)); then
	echo "FAIL: $1 printed nothing for $limit seconds"
	kill -QUIT -- -$job # Go prints its goroutines
	timeout 10 cat
	kill -KILL -- -$job 2>/dev/null
	exit 124
fi
wait $job
