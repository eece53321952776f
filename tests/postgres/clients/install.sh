#!/usr/bin/env bash
# Installs the Python drivers, their linters and the JDBC driver into a folder, unless it has them already.
# Needs Python 3.11 with venv, and Maven. The tests find the folder in POSTGRES_CLIENTS.
set -euo pipefail
folder="${1:?usage: install.sh FOLDER}"
here="$(dirname "${BASH_SOURCE[0]}")"
jdbc=42.7.7

# Makes the environment $2 from the list $1.
environment() {
    if ! cmp --silent "$here/$1" "$2/$1"; then
        python3 -m venv "$2"
        "$2/bin/pip" install --quiet --disable-pip-version-check --no-compile --requirement "$here/$1"
        cp "$here/$1" "$2"
    fi
}
environment requirements.txt "$folder"
# dbt and mypy need different versions of one library.
environment dbt.txt "$folder/dbt"
if [[ ! -f "$folder/postgresql-$jdbc.jar" ]]; then
    mvn --quiet --batch-mode dependency:copy "-Dartifact=org.postgresql:postgresql:$jdbc" \
        "-DoutputDirectory=$folder"
fi
ln -sf "postgresql-$jdbc.jar" "$folder/postgresql.jar"
