#!/usr/bin/env bash
# Runs Apache Kafka, Redis and MinIO on loopback, for development and tests. Linux only.
#
#   eval "$(deploy/services.sh start)"
#   deploy/services.sh start|stop|restart [kafka|kafka2|kafka3|redis|minio]...
#
# `start` installs what is missing, starts what is not running, waits until it is ready, and prints
# the variables that point Dovetail at it. Data, logs and ports are kept in DOVETAIL_SERVICES_DIR,
# so another folder is another instance, and deleting a stopped instance's folder resets it.
#
# `kafka2` and `kafka3` are further brokers, which start only when they are named. The brokers take more settings from
# kafka.local.properties in the instance's folder, and plug-ins from classes/.
set -euo pipefail

readonly KAFKA_VERSION=4.1.0
readonly BUCKET=dovetail
# Not secrets: MinIO listens on loopback only.
readonly ACCESS_KEY=dovetail SECRET_KEY=dovetail-local REGION=us-east-1
readonly START_SECONDS=240 STOP_SECONDS=60

cache="${XDG_CACHE_HOME:-$HOME/.cache}/dovetail"
programs="$cache/programs"
kafka_jars="$programs/kafka-$KAFKA_VERSION"
instance="$(realpath -m "${DOVETAIL_SERVICES_DIR:-$cache/services}")"
PATH="$PATH:$programs/minio/bin"

# The optimizing compiler and a parallel collector cost more than they save in a test run.
# Benchmarks set DOVETAIL_SERVICES_JAVA_OPTIONS=-Xmx1g to get them back.
read -ra java_options <<<"${DOVETAIL_SERVICES_JAVA_OPTIONS:--Xmx768m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC}"

fail() {
    echo "services.sh: $*" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

install_package() {
    has apt-get || fail "$1 is missing: install it with your package manager"
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1"
}

install_kafka() {
    has java || install_package default-jre-headless
    [[ ! -d $kafka_jars ]] || return 0
    has mvn || install_package maven
    local build
    build="$(mktemp -d "$programs/build.XXXXXX")"
    cat >"$build/pom.xml" <<POM
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId><artifactId>kafka</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>$KAFKA_VERSION</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
POM
    mvn --quiet --batch-mode --file "$build/pom.xml" -DincludeScope=runtime -DoutputDirectory=jars \
        org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies
    mv "$build/jars" "$kafka_jars"
    rm -r "$build"
}

install_kafka2() {
    install_kafka
}

install_kafka3() {
    install_kafka
}

install_redis() {
    has redis-server || install_package redis-server
}

install_minio() {
    has curl || install_package curl
    has minio && return
    has micromamba || fail "minio is missing: put it on the PATH, or install micromamba to fetch it"
    micromamba create --quiet --yes --prefix "$programs/minio" --channel conda-forge minio-server
}

# The port called $1, chosen on first use. It is below the range of outgoing connections, which
# could otherwise take it during a restart.
port() {
    local file="$instance/$1.port" number
    while [[ ! -s $file ]]; do
        number=$((20000 + RANDOM % 12000))
        grep -qs ":$(printf %04X "$number") " /proc/net/tcp /proc/net/tcp6 && continue
        grep -qsx "$number" "$instance"/*.port || echo "$number" >"$file"
    done
    cat "$file"
}

# A live process's id and start time, which together never name another process.
identity() {
    awk '$3 != "Z" { print $1, $22 }' "/proc/$1/stat" 2>/dev/null
}

is_running() {
    local pid started
    [[ -s $instance/$1.pid ]] && read -r pid started <"$instance/$1.pid" &&
        [[ "$(identity "$pid")" == "$pid $started" ]]
}

detach() {
    local service=$1
    shift
    setsid "$@" </dev/null >"$instance/$service.log" 2>&1 {lock}>&- &
    identity $! >"$instance/$service.pid"
}

# Starts the service $1 as the Kafka node $2 with the roles $3 and the listeners $4.
launch_broker() {
    local settings="$instance/$1.properties"
    cat >"$settings" <<SETTINGS
process.roles=$3
node.id=$2
controller.quorum.voters=1@127.0.0.1:$(port kafka-controller)
controller.listener.names=CONTROLLER
listeners=$4
advertised.listeners=$4
log.dirs=$instance/$1
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
transaction.abort.timed.out.transaction.cleanup.interval.ms=1000
group.initial.rebalance.delay.ms=0
log.cleaner.backoff.ms=1000
log.cleaner.dedupe.buffer.size=16777216
log.index.size.max.bytes=1048576
SETTINGS
    [[ ! -f $instance/kafka.local.properties ]] || cat "$instance/kafka.local.properties" >>"$settings"
    local java=(java "${java_options[@]}" -cp "$kafka_jars/*:$instance/classes")
    if [[ ! -f $instance/$1/meta.properties ]]; then
        "${java[@]}" kafka.tools.StorageTool format --cluster-id ZG92ZXRhaWwtbG9jYWwtMQ --config "$settings" \
            >"$instance/$1.log" 2>&1 || fail "cannot format Kafka's folder: see $instance/$1.log"
    fi
    detach "$1" "${java[@]}" kafka.Kafka "$settings"
}

launch_kafka() {
    local listeners
    listeners="PLAINTEXT://127.0.0.1:$(port kafka),CONTROLLER://127.0.0.1:$(port kafka-controller)"
    launch_broker kafka 1 broker,controller "$listeners"
}

launch_kafka2() {
    launch_broker kafka2 2 broker "PLAINTEXT://127.0.0.1:$(port kafka2)"
}

launch_kafka3() {
    launch_broker kafka3 3 broker "PLAINTEXT://127.0.0.1:$(port kafka3)"
}

launch_redis() {
    mkdir -p "$instance/redis"
    # Any save point makes Redis save when it is stopped.
    detach redis redis-server --bind 127.0.0.1 --port "$(port redis)" --dir "$instance/redis" --save 86400 1
}

launch_minio() {
    detach minio env MINIO_ROOT_USER=$ACCESS_KEY MINIO_ROOT_PASSWORD=$SECRET_KEY \
        MINIO_UPDATE=off MINIO_BROWSER=off MINIO_SCANNER_SPEED=slowest \
        minio server "$instance/minio" --address "127.0.0.1:$(port minio)" --certs-dir "$instance/minio-certs"
}

is_ready_kafka() {
    grep -qs 'Kafka Server started' "$instance/kafka.log"
}

is_ready_kafka2() {
    grep -qs 'Kafka Server started' "$instance/kafka2.log"
}

is_ready_kafka3() {
    grep -qs 'Kafka Server started' "$instance/kafka3.log"
}

is_ready_redis() {
    grep -qs 'Ready to accept connections' "$instance/redis.log"
}

# Ready means that the bucket exists: 409 says that it did already.
is_ready_minio() {
    grep -qs '^API:' "$instance/minio.log" || return 1
    local status
    status="$(curl --silent --noproxy '*' --max-time 10 --output /dev/null --write-out '%{http_code}' \
        --aws-sigv4 "aws:amz:$REGION:s3" --user "$ACCESS_KEY:$SECRET_KEY" \
        --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \
        --request PUT "http://127.0.0.1:$(port minio)/$BUCKET")"
    [[ $status == 200 || $status == 409 ]]
}

export_kafka() {
    echo "export DOVETAIL_KAFKA=127.0.0.1:$(port kafka)"
}

export_kafka2() {
    export_kafka
}

export_kafka3() {
    export_kafka
}

export_redis() {
    echo "export DOVETAIL_REDIS=redis://127.0.0.1:$(port redis)"
}

export_minio() {
    echo "export DOVETAIL_STORE=s3://$BUCKET"
    echo "export AWS_ENDPOINT_URL=http://127.0.0.1:$(port minio)"
    echo "export AWS_ALLOW_HTTP=true"
    echo "export AWS_REGION=$REGION"
    echo "export AWS_ACCESS_KEY_ID=$ACCESS_KEY"
    echo "export AWS_SECRET_ACCESS_KEY=$SECRET_KEY"
}

start() {
    local service deadline
    for service; do
        is_running "$service" && continue
        # Instances share the programs.
        (
            flock 9
            "install_$service" 9>&-
        ) 9>"$programs/lock" >&2
        rm -f "$instance/$service.log"
        "launch_$service"
    done
    deadline=$((SECONDS + START_SECONDS))
    for service; do
        until "is_ready_$service"; do
            is_running "$service" || fail "$service stopped while starting: see $instance/$service.log"
            ((SECONDS < deadline)) || fail "$service is not ready in time: see $instance/$service.log"
            sleep 0.2
        done
    done
    for service; do "export_$service"; done
}

stop() {
    local service pid deadline
    for service; do
        if is_running "$service"; then
            read -r pid _ <"$instance/$service.pid"
            kill "$pid"
            deadline=$((SECONDS + STOP_SECONDS))
            while is_running "$service"; do
                ((SECONDS < deadline)) || kill -KILL "$pid" || true
                sleep 0.2
            done
        fi
        rm -f "$instance/$service.pid"
    done
}

restart() {
    stop "$@"
    start "$@"
}

usage='usage: services.sh start|stop|restart [kafka|kafka2|kafka3|redis|minio]...'
action="${1:-}"
[[ $action =~ ^(start|stop|restart)$ ]] || fail "$usage"
shift
[[ $# -gt 0 || $action != stop ]] || set -- kafka3 kafka2 kafka redis minio
(($# > 0)) || set -- kafka redis minio
for name; do
    [[ $name =~ ^(kafka|kafka2|kafka3|redis|minio)$ ]] || fail "$usage"
done

mkdir -p "$programs" "$instance"
cd "$instance"
exec {lock}>lock
flock "$lock"
"$action" "$@"
