//! Deployments on real services. `eval "$(deploy/services.sh start)"` provides them.

mod roles;
mod store;
