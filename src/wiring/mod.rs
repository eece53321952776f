//! How the layers are put together, for the library and the binary alike. It is no part of the library's API.

mod layers;
mod runtimes;
mod settings;

pub use layers::Layers;
pub use runtimes::Runtimes;
pub use settings::{Settings, check_namespace};
