#!/usr/bin/env bash
# Installs the Python drivers, their linters and the JDBC driver into a folder, unless it has them already.
# Needs Python 3.11 with venv, and Maven. The tests find the folder in POSTGRES_CLIENTS.
set -euo pipefail
folder="${1:?usage: install.sh FOLDER}"
here="$(dirname "${BASH_SOURCE[0]}")"
jdbc=42.7.7

if ! cmp --silent "$here/requirements.txt" "$folder/requirements.txt"; then
    python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check --requirement "$here/requirements.txt"
    cp "$here/requirements.txt" "$folder"
fi
if [[ ! -f "$folder/postgresql-$jdbc.jar" ]]; then
    mvn --quiet --batch-mode dependency:copy "-Dartifact=org.postgresql:postgresql:$jdbc" \
        "-DoutputDirectory=$folder"
fi
ln -sf "postgresql-$jdbc.jar" "$folder/postgresql.jar"
