use std::process::ExitCode;

use anyhow::Result;
use postern_agent::{Agent, Config, doctor};
use postern_support::process;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    process::exit_code(run())
}

fn run() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    if let Some((_, arguments)) = arguments.split_first().filter(|(first, _)| *first == "doctor") {
        return process::block_on(1, doctor(Config::parse(arguments)?));
    }
    let config = Config::parse(&arguments)?;
    process::init_logging(config.log_level, config.log_format);
    process::block_on(config.threads, async {
        let stop = process::stop_signal()?;
        let agent = Agent::start(config).await?;
        stop.await;
        tracing::info!("stopping once the calls in progress finish; signal again to stop now");
        tokio::select! {
            () = agent.stop() => {}
            () = process::stop_signal()? => {}
        }
        Ok(())
    })
}
