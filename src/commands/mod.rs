//! The subcommands. Each has a type for its arguments, whose doc comments are its help, and a `run` method.
//!
//! A command that fails exits with status 1, unless [`Exit::of`](crate::exit::Exit::of) finds a more specific status
//! for the error.

mod agent;
mod backup;
mod bench;
mod call;
mod connection;
mod dead;
mod demo;
mod doctor;
mod drain;
mod fleet;
mod invite;
mod ior;
mod large;
mod links;
mod logs;
mod losses;
mod manual;
mod members;
mod names;
mod options;
mod outbox;
mod owner;
mod peek;
mod pipe;
mod printing;
mod queue;
mod recv;
mod reload;
mod remote;
mod replies;
mod report;
mod selector;
mod send;
mod serve;
mod served;
mod settle;
mod setup;
mod sim;
mod sites;
mod status;
mod stick;
mod store;
mod target;
mod temporary;
mod tokens;
mod topics;
mod trace;

pub(crate) use self::remote::Remote;
pub(crate) use self::target::Target;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Demo(demo::Demo),
    Init(setup::Init),
    Key(setup::Key),
    Invite(invite::Invite),
    Join(setup::Join),
    Agent(agent::Agent),
    Check(setup::Check),
    Reload(reload::Reload),
    Backup(backup::Backup),
    Restore(backup::Restore),
    Store(store::Store),
    Members(members::Members),
    Appoint(members::Appoint),
    Revoke(members::Revoke),
    Fleet(fleet::Fleet),
    Token(tokens::TokenCommand),
    Drain(drain::Drain),
    Send(send::Send),
    Recv(recv::Recv),
    Ack(settle::Ack),
    Nack(settle::Nack),
    Reject(settle::Reject),
    Extend(settle::Extend),
    Reply(settle::Reply),
    Call(call::Call),
    Poll(call::Poll),
    Serve(serve::Serve),
    Ior(ior::Ior),
    Publish(send::Publish),
    Subscribe(topics::Subscribe),
    Subscription(topics::Subscription),
    Retained(topics::Retained),
    List(sites::List),
    Cancel(trace::Cancel),
    Replies(replies::Replies),
    Outbox(outbox::Outbox),
    Queue(queue::Queue),
    Dead(dead::Dead),
    Losses(losses::Losses),
    Export(stick::Export),
    Import(stick::Import),
    Status(status::Status),
    Routes(status::Routes),
    Sites(sites::Sites),
    Links(links::Links),
    Link(links::Link),
    Trace(trace::Trace),
    Ping(trace::Ping),
    Doctor(doctor::Doctor),
    Logs(logs::Logs),
    Bench(bench::Bench),
    Sim(sim::Sim),
    Completions(manual::Completions),
    Man(manual::Man),
}

impl Command {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        target.check()?;
        let Some(folder) = target.dir().ok().and_then(|dir| owner::OtherUsersFolder::detect(&dir)) else {
            return self.dispatch(target).await;
        };
        if matches!(self, Self::Agent(_)) {
            folder.exec_as_owner()?;
        }
        let result = self.dispatch(target).await;
        result.and(folder.chown_new_files())
    }

    async fn dispatch(self, target: &Target) -> anyhow::Result<()> {
        match self {
            Self::Demo(command) => target.dir().map(|_| command.run())?.await,
            Self::Init(command) => command.run(&target.dir()?),
            Self::Key(command) => command.run(&target.dir()?),
            Self::Invite(command) => command.run(&target.dir()?).await,
            Self::Revoke(command) => command.run(&target.dir()?).await,
            Self::Members(command) => command.run(target).await,
            Self::Appoint(command) => command.run(&target.dir()?).await,
            Self::Fleet(command) => command.run(target).await,
            Self::Logs(command) => command.run(&target.dir()?).await,
            Self::Token(command) => command.run(target).await,
            Self::Drain(command) => command.run(target).await,
            Self::Join(command) => command.run(&target.dir()?),
            Self::Agent(command) => command.run(&target.dir()?).await,
            Self::Check(command) => command.run(&target.dir()?).await,
            Self::Reload(command) => command.run(target).await,
            Self::Backup(command) => command.run(&target.dir()?).await,
            Self::Restore(command) => command.run(&target.dir()?).await,
            Self::Store(command) => command.run(&target.dir()?).await,
            Self::Send(command) => command.run(target).await,
            Self::Recv(command) => command.run(target).await,
            Self::Ack(command) => command.run(target).await,
            Self::Nack(command) => command.run(target).await,
            Self::Reject(command) => command.run(target).await,
            Self::Extend(command) => command.run(target).await,
            Self::Reply(command) => command.run(target).await,
            Self::Call(command) => command.run(target).await,
            Self::Poll(command) => command.run(target).await,
            Self::Serve(command) => command.run(target).await,
            Self::Ior(command) => command.run(&target.dir()?),
            Self::Publish(command) => command.run(target).await,
            Self::Subscribe(command) => command.run(target).await,
            Self::Subscription(command) => command.run(target).await,
            Self::Retained(command) => command.run(target).await,
            Self::List(command) => command.run(target).await,
            Self::Cancel(command) => command.run(target).await,
            Self::Replies(command) => command.run(target).await,
            Self::Outbox(command) => command.run(target).await,
            Self::Queue(command) => command.run(target).await,
            Self::Dead(command) => command.run(target).await,
            Self::Losses(command) => command.run(target).await,
            Self::Export(command) => command.run(target).await,
            Self::Import(command) => command.run(target).await,
            Self::Status(command) => command.run(target).await,
            Self::Routes(command) => command.run(target).await,
            Self::Sites(command) => command.run(target).await,
            Self::Links(command) => command.run(target).await,
            Self::Link(command) => command.run(target).await,
            Self::Trace(command) => command.run(target).await,
            Self::Ping(command) => command.run(target).await,
            Self::Doctor(command) => command.run(target).await,
            Self::Bench(command) => command.run(target).await,
            Self::Completions(command) => target.dir().and_then(|_| command.run()),
            Self::Man(command) => target.dir().and_then(|_| command.run()),
            Self::Sim(command) => command.run(target).await,
        }
    }
}
