//! Certificates for 127.0.0.1 from an authority of the test's own. They need `openssl`.

use std::process::Command;

use tempfile::TempDir;

use super::stdout;

const NEW: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2";

/// A folder with `ca.pem`, `cert.pem` and `key.pem`.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let signed = "-subj /CN=server -out cert.pem -keyout key.pem -CA ca.pem -CAkey ca.key \
                      -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        for rest in ["-subj /CN=authority -out ca.pem -keyout ca.key", signed] {
            let arguments = NEW.split(' ').chain(rest.split_whitespace());
            stdout(Command::new("openssl").args(arguments).current_dir(&folder).output().unwrap());
        }
        Self(folder)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    pub fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }
}

/// A port that was free a moment ago.
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
