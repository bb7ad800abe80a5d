#!/bin/bash
# slowed-loopback.sh RATE PROGRAM [ARGUMENT...] runs a program in a network namespace of its own, whose loopback
# tc slows. All ranks that talk over it share that one rate, in both directions together.
PATH=$PATH:/usr/sbin:/sbin
# shellcheck disable=SC2016 # the inner shell expands them
exec unshare --map-root-user --net bash -c 'ip link set lo mtu 9000 up &&
    tc qdisc add dev lo root tbf rate "$0" burst 128k latency 100ms && exec "$@"' "$@"
