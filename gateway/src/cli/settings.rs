//! A flag for each setting, made from the settings' own schemas, so that the two cannot drift apart.

use std::marker::PhantomData;

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use postern_proto::api::{self, Patch};
use serde::Serialize;
use serde_json::Value;
use utoipa::PartialSchema;

/// Those of `T`'s settings that were given.
pub struct Settings<T>(pub Patch, PhantomData<T>);

impl<T: Default + Serialize + PartialSchema> Args for Settings<T> {
    fn augment_args(command: Command) -> Command {
        let schema = api::to_patch(&T::schema());
        api::to_patch(&T::default()).into_iter().fold(command, |command, (name, default)| {
            let property = &schema["properties"][&name];
            let mut described = [property].into_iter().chain(property["oneOf"].as_array().into_iter().flatten());
            let help =
                described.find_map(|part| part["description"].as_str()).unwrap_or_default().trim_end_matches('.');
            let help = format!("{help} [at first: {}]", super::output::text(&name, &default));
            let flag =
                Arg::new(name.clone()).long(name.replace('_', "-")).value_name("VALUE").help(help.trim().to_owned());
            command.arg(if default.is_boolean() { flag.num_args(0..=1).default_missing_value("true") } else { flag })
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Default + Serialize> FromArgMatches for Settings<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |(name, default): (String, Value)| {
            let text = matches.get_one::<String>(&name)?;
            let value = match &**text {
                "default" => Value::Null,
                list if default.is_array() => list.split(',').map(str::trim).filter(|item| !item.is_empty()).collect(),
                text => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
            };
            Some((name, value))
        };
        Ok(Settings(api::to_patch(&T::default()).into_iter().filter_map(given).collect(), PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}
