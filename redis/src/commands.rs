//! What each command does.

use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::{Bytes, BytesMut};
use postern_broker::channels::{Broadcast, Heard, Interest, Listener, NAME_BYTES_MAX, glob_match};
use postern_proto::Action;

use crate::{
    Host,
    reply::Reply,
    request::{Limits, Parser},
};

/// Clients choose their features by this.
const VERSION: &str = "7.0.15";
const BEFORE_LOGIN: Limits = Limits { arguments: 10, bytes: 16 << 10 };
const ARGUMENTS_MAX: usize = 10_000;
const TRANSACTION_BYTES_MAX: usize = 16 << 20;
/// StackExchange.Redis subscribes to this by itself, and does not connect unless it may.
const STACK_EXCHANGE_CHANNEL: &[u8] = b"__Booksleeve_MasterChanged";

static LAST_ID: AtomicUsize = AtomicUsize::new(0);

/// The text of an error reply.
type Outcome = Result<(), String>;

#[derive(Default)]
struct Transaction {
    commands: Vec<Vec<Bytes>>,
    bytes: usize,
    spoiled: bool,
}

pub struct Session<H> {
    pub host: H,
    pub listener: Listener,
    pub reply: Reply,
    pub closing: bool,
    id: usize,
    name: Option<Bytes>,
    transaction: Option<Transaction>,
    has_new_subscriptions: bool,
}

fn upper(word: &[u8]) -> String {
    String::from_utf8_lossy(&word[..word.len().min(64)]).to_ascii_uppercase()
}

fn wrong_arguments(name: &str) -> String {
    format!("ERR wrong number of arguments for '{}' command", name.to_lowercase())
}

impl<H: Host> Session<H> {
    pub fn new(host: H) -> Session<H> {
        let (listener, id) = (host.channels().listener(), LAST_ID.fetch_add(1, Ordering::Relaxed) + 1);
        Session {
            host,
            listener,
            reply: Reply::default(),
            closing: false,
            id,
            name: None,
            transaction: None,
            has_new_subscriptions: false,
        }
    }

    pub fn fail(&mut self, why: &str) {
        self.reply.error(&format!("ERR {why}"));
        self.closing = true;
    }

    pub fn deliver(&mut self, heard: Result<Vec<Heard>, &'static str>) {
        // Clients take a closed connection, and no error, as the sign to subscribe again.
        let Ok(heard) = heard else { return self.closing = true };
        for Heard { pattern, broadcast } in &heard {
            match pattern {
                Some(pattern) => self.reply.push(4).bulk("pmessage").bulk(pattern),
                None => self.reply.push(3).bulk("message"),
            }
            .bulk(&broadcast.channel)
            .bulk(&broadcast.body);
        }
    }

    pub async fn run_all(&mut self, parser: &mut Parser, input: &mut BytesMut) {
        while !self.closing {
            let after_login =
                Limits { arguments: ARGUMENTS_MAX, bytes: self.host.message_bytes_max() + 2 * NAME_BYTES_MAX };
            match parser.next(input, if self.host.is_logged_in() { after_login } else { BEFORE_LOGIN }) {
                Ok(Some(command)) => drop(self.run(command).await.map_err(|error| self.reply.error(&error))),
                Ok(None) => break,
                Err(cause) => self.fail(&format!("Protocol error: {cause}")),
            }
        }
        if std::mem::take(&mut self.has_new_subscriptions) {
            self.host.subscribed().await;
        }
    }

    async fn run(&mut self, command: Vec<Bytes>) -> Outcome {
        let name = upper(&command[0]);
        let restricted = !self.reply.resp3 && !self.listener.interests().is_empty();
        match (&*name, &command[1..]) {
            // A web page can make a browser send an HTTP request here, with commands in its body.
            ("POST" | "HOST:", _) => self.closing = true,
            ("QUIT", _) => self.closing = self.ok().is_ok(),
            ("RESET", _) => {
                self.host.log_out();
                (self.listener, self.transaction, self.name) = (self.host.channels().listener(), None, None);
                self.reply.status("RESET").resp3 = false;
            }
            ("PING", [] | [_]) if restricted => {
                _ = self.reply.array(2).bulk("pong").bulk(command.get(1).map_or(&[][..], |text| text))
            }
            _ if restricted && !name.ends_with("SUBSCRIBE") => {
                let allowed = "only (P)SUBSCRIBE / (P)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context";
                return Err(format!("ERR Can't execute '{}': {allowed}", name.to_lowercase()));
            }
            ("HELLO", arguments) => self.hello(arguments).await?,
            ("AUTH", [password] | [_, password]) => self.log_in(password).await.and_then(|()| self.ok())?,
            ("AUTH", _) => return Err(wrong_arguments(&name)),
            _ if !self.host.is_logged_in() => return Err("NOAUTH Authentication required.".into()),
            ("MULTI" | "EXEC" | "DISCARD", _) => self.transact(&name)?,
            _ if self.transaction.is_some() => self.enqueue(&name, command)?,
            (_, arguments) => self.execute(&name, arguments)?,
        }
        Ok(())
    }

    fn ok(&mut self) -> Outcome {
        self.reply.status("OK");
        Ok(())
    }

    async fn log_in(&mut self, password: &[u8]) -> Outcome {
        self.host.log_in(password).await.map_err(|problem| format!("WRONGPASS {problem}"))?;
        // What the previous login subscribed to may be more than this one is allowed.
        let allowed = |interest: &Interest| self.may_listen(interest);
        self.closing |= !self.listener.interests().iter().all(allowed);
        Ok(())
    }

    async fn hello(&mut self, arguments: &[Bytes]) -> Outcome {
        let (resp3, mut options) = match arguments {
            [] => (self.reply.resp3, arguments),
            [version, options @ ..] if version == "2" || version == "3" => (version == "3", options),
            _ => return Err("NOPROTO unsupported protocol version".into()),
        };
        while let [option, rest @ ..] = options {
            options = match (&*upper(option), rest) {
                ("AUTH", [_, password, rest @ ..]) => self.log_in(password).await.map(|()| rest)?,
                ("SETNAME", [name, rest @ ..]) => {
                    self.name = Some(name.clone());
                    rest
                }
                _ => return Err("ERR Syntax error in HELLO option".into()),
            };
        }
        if !self.host.is_logged_in() {
            return Err(
                "NOAUTH HELLO must be called with the client already authenticated, or with its AUTH option".into()
            );
        }
        self.reply.resp3 = resp3;
        self.reply.map(7).bulk("server").bulk("redis").bulk("version").bulk(VERSION);
        self.reply.bulk("proto").integer(if resp3 { 3 } else { 2 }).bulk("id").integer(self.id);
        self.reply.bulk("mode").bulk("standalone").bulk("role").bulk("master").bulk("modules").array(0);
        Ok(())
    }

    fn transact(&mut self, name: &str) -> Outcome {
        if name == "MULTI" && self.transaction.is_some() {
            return Err("ERR MULTI calls can not be nested".into());
        }
        match (name, self.transaction.take()) {
            ("MULTI", _) => self.transaction = Some(Transaction::default()),
            (_, None) => return Err(format!("ERR {name} without MULTI")),
            ("DISCARD", _) => {}
            (_, Some(Transaction { spoiled: true, .. })) => {
                return Err("EXECABORT Transaction discarded because of previous errors.".into());
            }
            (_, Some(Transaction { commands, .. })) => {
                self.reply.array(commands.len());
                for command in commands {
                    drop(self.execute(&upper(&command[0]), &command[1..]).map_err(|error| self.reply.error(&error)));
                }
                return Ok(());
            }
        }
        self.ok()
    }

    fn enqueue(&mut self, name: &str, command: Vec<Bytes>) -> Outcome {
        let transaction = self.transaction.get_or_insert_default();
        transaction.bytes += command.iter().map(|argument| argument.len() + 64).sum::<usize>();
        if !["PUBLISH", "PING", "ECHO"].contains(&name) || transaction.bytes > TRANSACTION_BYTES_MAX {
            transaction.spoiled = true;
            return Err("ERR a transaction may hold only PUBLISH, PING and ECHO, and at most 16 MiB".into());
        }
        transaction.commands.push(command);
        self.reply.status("QUEUED");
        Ok(())
    }

    fn execute(&mut self, name: &str, arguments: &[Bytes]) -> Outcome {
        let kind = if name.starts_with('P') { Interest::Pattern } else { Interest::Channel };
        match (name, arguments) {
            ("PUBLISH", [channel, body]) => {
                if !self.host.allows(Action::Send, channel) {
                    return Err("NOPERM the token has no send right on this channel".into());
                }
                let broadcast = Broadcast::new(channel.clone(), body.clone(), self.host.message_bytes_max());
                let deliveries = broadcast.and_then(|broadcast| self.host.publish(broadcast));
                self.reply.integer(deliveries.map_err(|problem| format!("ERR {problem}"))?)
            }
            ("SUBSCRIBE" | "PSUBSCRIBE", [_, ..]) => {
                return self.subscribe(name, arguments.iter().cloned().map(kind).collect());
            }
            ("UNSUBSCRIBE" | "PUNSUBSCRIBE", _) => return self.unsubscribe(name, arguments, kind),
            ("PUBSUB" | "CLIENT" | "CONFIG", [what, rest @ ..]) => return self.subcommand(name, &upper(what), rest),
            ("PING", []) => self.reply.status("PONG"),
            ("PING" | "ECHO", [text]) => self.reply.bulk(text),
            // Pub/sub ignores the database, and there are no keys: StackExchange.Redis asks for one on connecting.
            ("SELECT", [_]) => self.reply.status("OK"),
            ("GET", [key]) if key.starts_with(b"__Booksleeve") => self.reply.null(),
            ("COMMAND", _) => self.reply.array(0),
            ("INFO", _) => self.reply.bulk(format!(
                "# Server\r\nredis_version:{VERSION}\r\nredis_mode:standalone\r\npostern_version:{}\r\n\r\n\
                 # Persistence\r\nloading:0\r\n\r\n# Replication\r\nrole:master\r\nconnected_slaves:0\r\n",
                postern_proto::VERSION
            )),
            (
                "PUBLISH" | "SUBSCRIBE" | "PSUBSCRIBE" | "PUBSUB" | "CLIENT" | "CONFIG" | "PING" | "ECHO" | "SELECT",
                _,
            ) => {
                return Err(wrong_arguments(name));
            }
            _ => {
                return Err(format!("ERR unknown command '{name}': Postern serves only Redis's publish and subscribe"));
            }
        };
        Ok(())
    }

    fn may_listen(&self, interest: &Interest) -> bool {
        self.host.allows(Action::Receive, &interest.widened())
    }

    fn subscribe(&mut self, name: &str, interests: Vec<Interest>) -> Outcome {
        let mut allowed = Vec::new();
        for interest in interests {
            let shown = interest.name().clone();
            if self.may_listen(&interest) {
                allowed.push((shown, interest));
            } else if shown == STACK_EXCHANGE_CHANNEL {
                // Confirmed, and tied to the empty name, on which nobody can publish.
                allowed.push((shown, Interest::Channel(Bytes::new())));
            } else {
                return Err("NOPERM the token has no receive right on all that this would match".into());
            }
        }
        for (shown, interest) in allowed {
            self.listener.subscribe(&interest).map_err(|problem| format!("ERR {problem}"))?;
            self.reply.push(3).bulk(name.to_lowercase()).bulk(shown).integer(self.listener.interests().len());
        }
        self.has_new_subscriptions = true;
        Ok(())
    }

    fn unsubscribe(&mut self, name: &str, names: &[Bytes], kind: fn(Bytes) -> Interest) -> Outcome {
        let of_this_kind = |held: &&Interest| kind(held.name().clone()) == **held;
        let held = || self.listener.interests().iter().filter(of_this_kind).map(|held| held.name().clone()).collect();
        let names: Vec<Bytes> = if names.is_empty() { held() } else { names.to_vec() };
        if names.is_empty() {
            self.reply.push(3).bulk(name.to_lowercase()).null().integer(self.listener.interests().len());
        }
        for channel in names {
            self.listener.unsubscribe(&kind(channel.clone()));
            self.reply.push(3).bulk(name.to_lowercase()).bulk(channel).integer(self.listener.interests().len());
        }
        Ok(())
    }

    fn subcommand(&mut self, name: &str, what: &str, arguments: &[Bytes]) -> Outcome {
        match (name, what, arguments) {
            ("PUBSUB", ..) => return self.introspect(what, arguments),
            ("CLIENT", "SETNAME", [name]) => {
                self.name = Some(name.clone());
                self.reply.status("OK")
            }
            ("CLIENT", "GETNAME", []) => match &self.name {
                Some(name) => self.reply.bulk(name),
                None => self.reply.null(),
            },
            ("CLIENT", "SETINFO", [_, _]) => self.reply.status("OK"),
            ("CLIENT", "ID", []) => self.reply.integer(self.id),
            ("CONFIG", "GET", _) => self.reply.map(0),
            _ => return Err(format!("ERR unknown subcommand '{what}' of {name}")),
        };
        Ok(())
    }

    /// Shows only what this login could itself subscribe to.
    fn introspect(&mut self, what: &str, arguments: &[Bytes]) -> Outcome {
        let mut interests = self.host.channels().interests();
        interests.retain(|interest, _| self.may_listen(interest) && !interest.name().is_empty());
        let is_pattern = |interest: &&Interest| matches!(interest, Interest::Pattern(_));
        match (what, arguments) {
            ("NUMPAT", []) => drop(self.reply.integer(interests.keys().filter(is_pattern).count())),
            ("NUMSUB", channels) => {
                self.reply.array(2 * channels.len());
                for channel in channels {
                    self.reply
                        .bulk(channel)
                        .integer(interests.get(&Interest::Channel(channel.clone())).copied().unwrap_or(0));
                }
            }
            ("CHANNELS", [] | [_]) => {
                let wanted = |name: &&Bytes| {
                    arguments.first().is_none_or(|pattern| pattern.len() <= NAME_BYTES_MAX && glob_match(pattern, name))
                };
                let names: Vec<&Bytes> = interests
                    .keys()
                    .filter(|interest| !is_pattern(interest))
                    .map(Interest::name)
                    .filter(wanted)
                    .collect();
                self.reply.array(names.len());
                names.into_iter().for_each(|name| _ = self.reply.bulk(name));
            }
            _ => return Err(format!("ERR unknown subcommand '{what}' of PUBSUB")),
        }
        Ok(())
    }
}
