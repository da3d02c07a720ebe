use std::{borrow::Borrow, fmt, ops::Deref, str::FromStr, sync::Arc};

use crate::{Code, Problem, quoted};

/// The name of a service, queue, topic or subscription, folded to lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, utoipa::ToSchema)]
#[schema(value_type = String, example = "orders")]
pub struct Name(Arc<str>);

impl Name {
    pub const LEN_MAX: usize = 260;
    const POISON_SUFFIX: &str = "-poison";

    /// The queue that keeps this queue's failed messages.
    pub fn poison(&self) -> Name {
        Name(format!("{self}{}", Self::POISON_SUFFIX).into())
    }

    /// The queue that holds this service's stored calls.
    pub fn calls(&self) -> Name {
        Name(format!("{self}-calls").into())
    }

    /// The queue behind one of this topic's subscriptions.
    pub fn subscription(&self, subscription: &Name) -> Result<Name, Problem> {
        format!("{self}-{subscription}").parse()
    }

    /// The name as one segment of a URL path.
    pub fn in_path(&self) -> String {
        self.replace('/', "%2F")
    }
}

impl FromStr for Name {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let refuse = |why: &str| Err(Code::InvalidName.because(format!("the name {} {why}", quoted(text))));
        let folded = text.to_ascii_lowercase();
        // The longest name must still be able to name the queues derived from it.
        let stem = folded.strip_suffix(Self::POISON_SUFFIX).unwrap_or(&folded);
        let stem = stem.strip_suffix("-calls").unwrap_or(stem);
        if !folded.starts_with(|first: char| first.is_ascii_alphanumeric()) {
            return refuse("must start with a letter or digit");
        }
        if !folded.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/".contains(&byte)) {
            return refuse("may hold only a-z, 0-9, '.', '_', '-' and '/'");
        }
        if stem.len() > Self::LEN_MAX {
            return refuse("is longer than 260 characters");
        }
        Ok(Name(folded.into()))
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

crate::serde_as_text!(Name);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_fold_to_lower_case() {
        assert_eq!(&*"EU/Orders.v2".parse::<Name>().unwrap(), "eu/orders.v2");
    }

    #[test]
    fn bad_names_are_refused_with_the_cause() {
        for (name, cause) in
            [("", "start"), ("-a", "start"), ("a b", "only"), ("é", "start"), (&"a".repeat(261), "260")]
        {
            assert!(name.parse::<Name>().unwrap_err().detail.contains(cause), "{name}");
        }
    }

    #[test]
    fn the_longest_name_still_has_derived_names() {
        let name: Name = "a".repeat(260).parse().unwrap();
        assert_eq!(name.calls().poison().parse::<Name>().unwrap(), name.calls().poison());
    }
}
