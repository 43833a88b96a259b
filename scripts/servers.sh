# Starts and stops the tests' servers, on 127.0.0.1 only. Sourced by scripts/test and scripts/bench.

postgres_data=
ministack_pid=

# Keeps every AWS client off the network and away from the user's own account and settings.
stay_on_loopback() {
  unset "${!AWS_@}"
  export AWS_EC2_METADATA_DISABLED=true AWS_ACCESS_KEY_ID=local AWS_SECRET_ACCESS_KEY=local
  export AWS_REGION=us-east-1 AWS_DEFAULT_REGION=us-east-1
  export AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null
  export AWS_ENDPOINT_URL=http://127.0.0.1:9 # A closed port, until a server takes its place.
  export NO_PROXY=127.0.0.1${NO_PROXY:+,$NO_PROXY} no_proxy=127.0.0.1${no_proxy:+,$no_proxy}
  export SAM_CLI_TELEMETRY=0
  # ministack removes containers that it takes for its own from any Docker daemon that it finds.
  export DOCKER_HOST=unix://$scratch/no-docker
}

free_port() {
  "$tools/ministack/bin/python" -c \
    'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

# PostgreSQL refuses to run as root.
as_database_owner() {
  if [[ $EUID -eq 0 ]]; then (cd / && runuser -u nobody -- "$@"); else "$@"; fi
}

# A throw-away authority, and from it a certificate for the name "localhost" alone.
make_certificates() {
  local new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2) output
  output=$(
    cd "$postgres_data" && exec 2>&1 &&
      as_database_owner "${new[@]}" -subj /CN=test-ca -keyout "$PWD/ca.key" -out "$PWD/ca.crt" &&
      as_database_owner "${new[@]}" -subj /CN=localhost -CA "$PWD/ca.crt" -CAkey "$PWD/ca.key" \
        -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE \
        -keyout "$PWD/server.key" -out "$PWD/server.crt"
  ) || fail "the database's certificate could not be made, which needs OpenSSL 3: $output"
  export FOLDSTREAM_TEST_DATABASE_CA=$postgres_data/ca.crt
}

start_postgres() {
  need_ministack # For the Python that finds a port.
  need_postgres
  local port
  port=$(free_port)
  postgres_data=$(mktemp -d "$scratch/postgres.XXXXXX")
  if [[ $EUID -eq 0 ]]; then
    chmod a+x "$scratch"
    chown nobody "$postgres_data"
  fi
  as_database_owner "$postgres_bin/initdb" --pgdata "$postgres_data" --username postgres \
    --auth trust --encoding UTF8 --no-locale --no-sync >/dev/null
  make_certificates
  # Members of this role need their password. Everyone else is trusted.
  printf '%s\n' 'host all +with_password 127.0.0.1/32 scram-sha-256' "$(<"$postgres_data/pg_hba.conf")" >"$postgres_data/pg_hba.conf"
  as_database_owner "$postgres_bin/pg_ctl" start --silent --wait --pgdata "$postgres_data" \
    --log "$postgres_data/log" \
    --options "-h 127.0.0.1 -p $port -k '' -c ssl=on -c fsync=off -c max_connections=300" ||
    fail "PostgreSQL did not start: $(tail "$postgres_data/log")"
  export FOLDSTREAM_TEST_DATABASE_URL=postgres://postgres@127.0.0.1:$port/postgres
  # For the test of a crash.
  export FOLDSTREAM_TEST_DATABASE_RESTART=$scratch/restart-postgres
  {
    declare -f as_database_owner
    printf '%q ' as_database_owner "$postgres_bin/pg_ctl" restart --silent --wait --mode immediate \
      --pgdata "$postgres_data" --log "$postgres_data/log"
  } >"$FOLDSTREAM_TEST_DATABASE_RESTART"
}

start_ministack() {
  need_ministack
  need_node
  local port attempt
  port=$(free_port)
  export AWS_ENDPOINT_URL=http://127.0.0.1:$port
  mkdir -p "$scratch/ministack"
  # Job control gives it a process group of its own, which the functions that it starts join.
  set -m
  BIND_HOST=127.0.0.1 MINISTACK_HOST=127.0.0.1 GATEWAY_PORT=$port SFTP_ENABLED=0 IOT_MTLS_ENABLED=0 \
    TMPDIR=$scratch/ministack NODE_PATH=$tools/node/node_modules \
    "$tools/ministack/bin/ministack" </dev/null >"$scratch/ministack.log" 2>&1 &
  ministack_pid=$!
  set +m
  for attempt in {1..120}; do
    if (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; then
      export FOLDSTREAM_TEST_MINISTACK_URL=$AWS_ENDPOINT_URL
      return
    fi
    kill -0 "$ministack_pid" 2>/dev/null || break
    sleep 0.5
  done
  fail "ministack did not start after $attempt checks: $(tail "$scratch/ministack.log")"
}

stop_servers() {
  if [[ -n $ministack_pid ]]; then
    kill -KILL -- "-$ministack_pid" 2>/dev/null || true
    wait "$ministack_pid" 2>/dev/null || true
    ministack_pid=
  fi
  # pg_ctl signals the process id that the server wrote there.
  if [[ -n $postgres_data && -f $postgres_data/postmaster.pid ]]; then
    as_database_owner "$postgres_bin/pg_ctl" stop --silent --mode immediate --pgdata "$postgres_data" || true
  fi
}
