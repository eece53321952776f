//! Deployments on real services. `eval "$(deploy/services.sh start)"` provides them.

mod doubt;
mod roles;
mod store;
mod versions;
