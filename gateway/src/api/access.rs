//! From a name and a token to a queue or a topic. Rights are checked before existence, so that a 404 gives nothing away.

use postern_broker::{Entity, Kind};
use postern_proto::{Action, Code, Name, Result};

use crate::{auth::Principal, gateway::Gateway};

pub const ANY: &[Action] = &[Action::Receive, Action::Send, Action::Manage];

/// The service whose stored calls these are.
pub fn service_of(calls: &Entity) -> &str {
    calls.name.strip_suffix("-calls").unwrap_or(&calls.name)
}

/// Whether the token has one of `actions` on it. A right on a queue covers its poison queue.
pub fn allows(principal: &Principal, entity: &Entity, actions: &[Action]) -> bool {
    if entity.kind == Kind::Calls {
        return principal.may(Action::Manage, service_of(entity));
    }
    let allows = |action| {
        principal.may(action, &entity.name)
            || (entity.address.poison && principal.may(action, &entity.name.poison()))
            || (action == Action::Manage && principal.may(action, &entity.family_name))
    };
    actions.iter().copied().any(allows)
}

fn find(gateway: &Gateway, principal: &Principal, name: &Name, actions: &[Action]) -> Result<Option<Entity>> {
    let found = gateway.broker.resolve(name)?;
    let by_name = |action| {
        principal.may(action, name) || name.strip_suffix("-poison").is_some_and(|queue| principal.may(action, queue))
    };
    match found {
        Some(entity) if allows(principal, &entity, actions) => Ok(Some(entity)),
        Some(entity) if entity.kind == Kind::Calls && actions.iter().copied().any(by_name) => {
            Err(principal.lacks(Action::Manage, service_of(&entity)))
        }
        None if actions.iter().copied().any(by_name) => Ok(None),
        _ => Err(principal.lacks(actions[0], name)),
    }
}

pub fn queue(gateway: &Gateway, principal: &Principal, name: &Name, actions: &[Action]) -> Result<Entity> {
    match find(gateway, principal, name, actions)? {
        Some(entity) if entity.kind == Kind::Topic => {
            Err(Code::NotFound.because(format!("{name} is a topic, not a queue")))
        }
        found => found.ok_or_else(|| {
            Code::NotFound.because(format!("there is no queue {name}; create it with: postern queue set {name}"))
        }),
    }
}

pub fn topic(gateway: &Gateway, principal: &Principal, name: &Name, actions: &[Action]) -> Result<Entity> {
    find(gateway, principal, name, actions)?.filter(|entity| entity.kind == Kind::Topic).ok_or_else(|| no_topic(name))
}

pub fn no_topic(name: &Name) -> postern_proto::Problem {
    Code::NotFound.because(format!("there is no topic {name}; create it with: postern topic set {name}"))
}
