//! Messages about the tunnel as a whole, in JSON. Unknown fields and unknown messages are skipped.

use serde::{Deserialize, Serialize};

use crate::{Name, Rights, api::Limits};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Control {
    /// The agent's first message.
    Hello(Hello),
    /// The gateway's answer, once the agent's services can be called.
    Welcome(Welcome),
    /// From the agent, when an origin stops or starts taking connections.
    Health { service: Name, error: Option<String> },
    /// From either end: open no more streams here, since this end stops once those in progress finish.
    Draining,
    /// From the gateway, just before it closes a tunnel that it will not have.
    Refused { code: String, detail: String },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: String,
    /// Names the agent's data folder. Leases outlive a link only for the agent whose journal covers them.
    pub instance: String,
    pub services: Vec<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub version: String,
    pub subject: String,
    pub rights: Rights,
    pub limits: Limits,
}
