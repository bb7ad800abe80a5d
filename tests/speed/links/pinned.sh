#!/bin/bash
# pinned.sh CORE,CORE... PROGRAM [ARGUMENT...] runs each rank of mpirun on its own core of the list.
IFS=, read -ra cores <<<"$1"
exec taskset --cpu-list "${cores[${OMPI_COMM_WORLD_RANK:-0}]}" "${@:2}"
