# shellcheck shell=bash
# Plumbing for the examples: a temporary folder, background programs on free ports, and cleaning up after both.
set -euo pipefail

# Settings meant for a real gateway must not steer an example.
unset "${!POSTERN_@}"
export no_proxy='*' NO_PROXY='*'

work=$(mktemp -d)
declare -a running=()

finish() {
    local status=$? name
    for name in ${running[@]+"${running[@]}"}; do stop "$name"; done
    if [ "$status" -ne 0 ]; then tail -n 20 "$work"/*.log >&2 2>/dev/null || true; fi
    rm -rf "$work"
}
trap finish EXIT
trap 'exit 130' INT TERM

needs() {
    local program
    for program in "$@"; do
        command -v "$program" >/dev/null || { echo "This example needs $program on PATH." >&2; exit 1; }
    done
}

say() { printf '\n%s\n' "$*"; }

# Runs a command, and indents what it prints.
show() { "$@" | awk '{ print "    " $0 }'; }

# start NAME COMMAND...: runs it in the background, with its output in NAME.log.
start() {
    local name=$1
    shift
    : >"$work/$name.log"
    "$@" >>"$work/$name.log" 2>&1 &
    echo $! >"$work/$name.pid"
    # Newest first, which is the order to stop them in.
    running=("$name" ${running[@]+"${running[@]}"})
}

stop() {
    [ -e "$work/$1.pid" ] || return 0
    local pid
    pid=$(cat "$work/$1.pid")
    rm "$work/$1.pid"
    kill "$pid" 2>/dev/null || true
    wait "$pid" 2>/dev/null || true
}

# Repeats a command until it succeeds, for a minute at most.
eventually() {
    local deadline=$((SECONDS + 60))
    until "$@" >/dev/null 2>&1; do
        [ "$SECONDS" -lt "$deadline" ] || { echo "Gave up waiting for: $*" >&2; return 1; }
        sleep 0.05
    done
}

# wait_for NAME TEXT: until that program has printed it.
wait_for() { eventually grep -q -- "$2" "$work/$1.log"; }

# address_of NAME TEXT: the address on the line where that program printed it.
address_of() {
    wait_for "$1" "$2.*127\.0\.0\.1:[0-9]" || return 1
    sed -n "/$2/{s/.*\(127\.0\.0\.1:[0-9]*\).*/\1/p;q;}" "$work/$1.log"
}

# Sets $gateway and points the CLI at it. Started again, it has the same address and data.
start_gateway() {
    start gateway postern serve --data "$work/gateway" --listen "${gateway_address:-127.0.0.1:0}" \
        --admin-listen 127.0.0.1:0
    gateway_address=$(address_of gateway " listening ")
    gateway=http://$gateway_address
    export POSTERN_URL=$gateway POSTERN_DATA=$work/gateway
}

# start_agent NAME TOKEN FLAGS...
start_agent() {
    local name=$1
    printf '%s\n' "$2" >"$work/$name.token"
    shift 2
    start "$name" postern-agent --gateway "$gateway" --token-file "$work/$name.token" --data "$work/$name" "$@"
    wait_for "$name" " connected "
}
