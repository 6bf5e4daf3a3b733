# What the scripts of this folder share: a scratch folder, and installing programs.

export PIP_QUIET=1
SKIPPED=77 # the status of a step that cannot run here

# A folder that the caller names in CI_SCRATCH is kept, so a second run installs nothing again.
if [[ -z ${CI_SCRATCH:-} ]]; then
    CI_SCRATCH=$(mktemp -d)
    trap 'rm -rf "$CI_SCRATCH"' EXIT
fi
export CI_SCRATCH
scratch=$CI_SCRATCH
mkdir -p "$scratch"

skip() {
    echo "skipped, since $*"
    exit "$SKIPPED"
}

# once FUNCTION: calls it unless it has already succeeded. Another caller waits for the first.
once() {
    (
        flock 9
        [[ -e $scratch/$1.done ]] || { "$1" 9>&-; touch "$scratch/$1.done"; }
    ) 9>"$scratch/$1.lock"
}

# environment NAME REQUIREMENT...
environment() {
    python3 -m venv "$scratch/$1"
    "$scratch/$1/bin/pip" install --no-compile "${@:2}"
}

# debian_packages PACKAGE...
debian_packages() {
    [[ $(dpkg-query --show --showformat='${db:Status-Status}\n' "$@" 2>&1 | sort -u) != installed ]] || return 0
    DEBIAN_FRONTEND=noninteractive flock "$scratch/apt.lock" sh -c \
        'apt-get update -qq; apt-get install -y -qq --no-install-recommends "$@"' apt "$@" >/dev/null
}

# need_program PROGRAM PACKAGE
need_program() {
    command -v "$1" >/dev/null || debian_packages "$2"
}

# conda_environment NAME ARGUMENT...
conda_environment() {
    command -v micromamba >/dev/null || skip "micromamba is not on PATH"
    timeout 10m micromamba create --quiet --yes --prefix "$scratch/$1" --channel conda-forge "${@:2}" ||
        skip "conda-forge could not supply ${*:2}"
}

# foreign_packages SITE_PACKAGES PIP_ARGUMENT...: for another platform, with this clone as minidl.
foreign_packages() {
    python3 -m pip install --no-compile --only-binary :all: --target "$@" ||
        skip "pip could not supply the packages"
    rm -r "$1/minidl"
    realpath --relative-to "$1" . >"$1/minidl.pth"
}
