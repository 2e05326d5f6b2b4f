//! The subcommands. Each has a type for its arguments, whose doc comments are its help, and a `run` method.
//!
//! An error ends a command with status 1, unless [`Exit::of`](crate::exit::Exit::of) knows better.

mod agent;
mod call;
mod connection;
mod demo;
mod recv;
mod report;
mod send;
mod serve;
mod settle;
mod setup;
mod sim;

use std::path::Path;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Demo(demo::Demo),
    Init(setup::Init),
    Invite(setup::Invite),
    Join(setup::Join),
    Agent(agent::Agent),
    Check(setup::Check),
    Send(send::Send),
    Recv(recv::Recv),
    Ack(settle::Ack),
    Nack(settle::Nack),
    Extend(settle::Extend),
    Reply(settle::Reply),
    Call(call::Call),
    Poll(call::Poll),
    Serve(serve::Serve),
    Status(report::Status),
    Routes(report::Routes),
    Sim(sim::Sim),
}

impl Command {
    /// Runs the command for the site whose folder is `dir`.
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        match self {
            Self::Demo(command) => command.run().await,
            Self::Init(command) => command.run(dir),
            Self::Invite(command) => command.run(dir),
            Self::Join(command) => command.run(dir),
            Self::Agent(command) => command.run(dir).await,
            Self::Check(command) => command.run(dir),
            Self::Send(command) => command.run(dir).await,
            Self::Recv(command) => command.run(dir).await,
            Self::Ack(command) => command.run(dir).await,
            Self::Nack(command) => command.run(dir).await,
            Self::Extend(command) => command.run(dir).await,
            Self::Reply(command) => command.run(dir).await,
            Self::Call(command) => command.run(dir).await,
            Self::Poll(command) => command.run(dir).await,
            Self::Serve(command) => command.run(dir).await,
            Self::Status(command) => command.run(dir).await,
            Self::Routes(command) => command.run(dir).await,
            Self::Sim(command) => command.run().await,
        }
    }
}
