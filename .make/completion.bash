# Bash completion for moerig. It asks the command's own --help, so it knows whatever that version offers.
# shellcheck shell=bash

_moerig() {
    local program=${1/#\~\//$HOME/} word=$2 flag=$3 choices
    COMPREPLY=()
    if [[ $flag == = ]]; then # bash splits --device=cpu in three
        flag=${COMP_WORDS[COMP_CWORD - 2]}
    fi

    if ((COMP_CWORD == 1)) || [[ $COMP_CWORD == 2 && $flag == help ]]; then
        choices="--help --version $("$program" --help 2>/dev/null | sed -n 's/^  \([a-z][a-z-]*\) .*/\1/p')"
    else
        local help
        help=$("$program" help "${COMP_WORDS[1]}" 2>/dev/null)
        if [[ $word == -* ]]; then
            choices=$(awk '/^  --/ { print $1 }' <<<"$help")
        else
            choices=$(awk -v flag="$flag" '/^  --/ && $1 == flag && gsub(/\|/, " ", $2) { print $2 }' <<<"$help")
        fi
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

# With nothing to offer, bash completes file names.
complete -o default -F _moerig moerig
