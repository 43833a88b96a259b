# Finds or installs the programs that the tests need. Sourced by scripts/test and scripts/bench.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/foldstream
# The first release, with which every later one stays compatible.
release=5804e9a

# install_system WHAT APT_PACKAGES DNF_PACKAGES BREW_PACKAGES
install_system() {
  local what=$1 as_root=() commands
  if command -v apt-get >/dev/null; then
    commands="apt-get update -q && DEBIAN_FRONTEND=noninteractive apt-get install -qy $2"
  elif command -v dnf >/dev/null; then
    commands="dnf install -qy $3"
  elif command -v brew >/dev/null; then
    commands="brew install $4"
  else
    fail "$what is missing, and there is no apt-get, dnf or brew to install it with. Install it and run this again."
  fi
  if [[ $EUID -ne 0 && $commands != brew* ]]; then
    as_root=(sudo)
    [[ -t 0 ]] || as_root+=(--non-interactive)
  fi
  say "installing $what: $commands"
  ${as_root[@]+"${as_root[@]}"} sh -c "$commands" ||
    fail "$what is missing and could not be installed. Run this with the rights to install packages: $commands"
}

# pinned NAME INSTALLER: calls INSTALLER FOLDER PINS, unless the folder already holds those pins.
pinned() {
  local folder=$tools/$1 pins=$root/scripts/requirements-$1.txt
  cmp -s "$pins" "$folder/installed.txt" && return
  say "installing scripts/requirements-$1.txt into $folder"
  mkdir -p "$folder"
  "$2" "$folder" "$pins"
  cp "$pins" "$folder/installed.txt"
}

has_python() {
  python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

pip_install() {
  has_python || install_system Python "python3 python3-venv" python3 python
  has_python || fail "the test tools need python3 to be 3.11 or later, with its venv module"
  [[ -x $1/bin/pip ]] || python3 -m venv "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check --requirement "$2"
}

npm_install() {
  xargs npm install --prefix "$1" --ignore-scripts --no-audit --no-fund --loglevel error <"$2"
}

# Two environments, because SAM and ministack pin different versions of boto3.
need_sam() {
  pinned sam pip_install
  # First, so that cargo-lambda finds zig through this environment's python3.
  PATH=$tools/sam/bin:$PATH
}

need_ministack() {
  pinned ministack pip_install
}

need_node() {
  command -v node >/dev/null && command -v npm >/dev/null ||
    install_system Node "nodejs npm" "nodejs npm" node
  pinned node npm_install
}

need_qemu() {
  command -v qemu-aarch64 >/dev/null && [[ -f /usr/aarch64-linux-gnu/lib/libgcc_s.so.1 ]] && return
  command -v apt-get >/dev/null || fail "the arm64 stage needs Debian's or Ubuntu's qemu-user and arm64 libraries"
  install_system qemu "qemu-user libgcc-s1-arm64-cross" "" ""
}

# Optimizing it would take longer than it saves.
need_semver_checks() {
  CARGO_PROFILE_DEV_DEBUG=false cargo install cargo-semver-checks@0.51.0 --locked --debug \
    --root "$tools/semver" --target-dir "$scratch/semver-checks"
}

# Prints the folder of the PostgreSQL server's programs, which is seldom on the path.
find_postgres() {
  local initdb
  for initdb in "$(command -v initdb)" /usr/lib/postgresql/*/bin/initdb /usr/pgsql-*/bin/initdb \
    /opt/homebrew/opt/postgresql*/bin/initdb /usr/local/opt/postgresql*/bin/initdb; do
    if [[ -x $initdb && -x ${initdb%/*}/postgres ]]; then
      echo "${initdb%/*}"
      return
    fi
  done
  return 1
}

need_postgres() {
  command -v openssl >/dev/null || install_system OpenSSL openssl openssl openssl
  find_postgres >/dev/null || install_system PostgreSQL postgresql postgresql-server postgresql@17
  postgres_bin=$(find_postgres) || fail "PostgreSQL's initdb was not found. Put its folder on the path."
}
