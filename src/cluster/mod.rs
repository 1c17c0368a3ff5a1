//! The API server as the controller reads it: clients, watches, Secrets and the Lease. Uses `api` and `model`.

pub mod client;
pub mod crd;
mod credentials;
mod feed;
pub mod kubeconfig;
mod label_keys;
pub mod lease;
mod links;
mod network;
mod proxy;
mod resources;
pub mod secrets;
mod sight;
pub mod slim;
mod watch;

use feed::{Feed, event};
pub use feed::{Options, follow};
pub use links::LinkEvent;
pub use sight::Sight;
pub use watch::{client_error, events};
