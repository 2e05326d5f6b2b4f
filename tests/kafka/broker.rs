//! An Apache Kafka broker for one test, on loopback. It has a plain port, and one with TLS and SASL.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::LazyLock;

use crate::harness::{Invocation, Port, Process, Site, wait_until};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// The class path, once the Java source is compiled.
static CLASSES: LazyLock<String> = LazyLock::new(|| {
    let (libraries, classes) =
        (format!("{REPOSITORY}/target/kafka/*"), concat!(env!("CARGO_TARGET_TMPDIR"), "/kafka"));
    Invocation::of("javac")
        .args(["-cp", &libraries, "-d", classes, "tests/kafka/Records.java"])
        .current_dir(REPOSITORY)
        .ok();
    format!("{libraries}:{classes}")
});

fn java(class: &str) -> Invocation {
    Invocation::of("java").args([
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        "-Xmx1g",
        "-cp",
        &CLASSES,
        class,
    ])
}

pub(crate) struct Broker {
    process: Option<Process>,
    pub(crate) plain: Port,
    /// The port at which the user `app` logs in with the password `open-sesame`. Its certificate is the site's `broker.pem`.
    pub(crate) secure: Port,
    _controller: Port,
    properties: PathBuf,
}

impl Broker {
    /// Starts a broker with `topics`, each given as `NAME:PARTITIONS`. Its files are beside the site's.
    pub(crate) fn start(site: &Site, topics: &str) -> Self {
        let [plain, secure, controller] = [(); 3].map(|()| Port::reserve());
        let [properties, keys, data] = ["properties", "keys", "kafka"].map(|name| site.scratch(name));
        let certificate = fs::read(site.create_certificate("broker")).unwrap();
        fs::write(&keys, [fs::read(site.dir.join("broker.key")).unwrap(), certificate].concat()).unwrap();
        let [open, closed, quorum] = [&plain, &secure, &controller].map(Port::address);
        let (keys, data, login) = (keys.display(), data.display(), "org.apache.kafka.common.security");
        let settings = format!(
            "process.roles=broker,controller
             node.id=1
             log.dirs={data}
             controller.quorum.voters=1@{quorum}
             controller.listener.names=CONTROLLER
             listeners=PLAINTEXT://{open},SASL_SSL://{closed},CONTROLLER://{quorum}
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
             ssl.keystore.type=PEM
             ssl.keystore.location={keys}
             sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
             listener.name.sasl_ssl.plain.sasl.jaas.config={login}.plain.PlainLoginModule required user_app=\"open-sesame\";
             listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={login}.scram.ScramLoginModule required;
             auto.create.topics.enable=false
             broker.session.timeout.ms=3000
             broker.heartbeat.interval.ms=500
             offsets.topic.num.partitions=1
             offsets.topic.replication.factor=1
             transaction.state.log.num.partitions=1
             transaction.state.log.replication.factor=1
             transaction.state.log.min.isr=1"
        );
        fs::write(&properties, settings).unwrap();
        let format = [
            "format",
            "--cluster-id=waypost-tests-cluster0",
            "--add-scram=SCRAM-SHA-512=[name=app,password=open-sesame]",
        ];
        java("kafka.tools.StorageTool").args(format).arg("--config").arg(&properties).ok();
        let mut broker = Self { process: None, plain, secure, _controller: controller, properties };
        broker.run();
        broker.records(&format!("create {topics}")).ok();
        broker
    }

    pub(crate) fn run(&mut self) {
        let process = self.process.insert(java("kafka.Kafka").arg(&self.properties).spawn());
        wait_until("Kafka listens", || {
            assert!(process.is_running(), "Kafka has exited: {}", process.stdout());
            TcpStream::connect(self.plain.address()).is_ok()
        });
    }

    /// Kills the broker with SIGKILL.
    pub(crate) fn kill(&mut self) {
        self.process = None;
    }

    /// Runs `Records.java` with these arguments.
    pub(crate) fn records(&self, arguments: &str) -> Invocation {
        java("Records").arg(self.plain.address().to_string()).args(arguments.split(' '))
    }

    /// The fields of each committed record, once there are at least `count`.
    #[track_caller]
    pub(crate) fn read(&self, topic: &str, count: usize) -> Vec<Vec<String>> {
        let mut lines = String::new();
        wait_until(&format!("{topic} has {count} records"), || {
            lines = self.records(&format!("read {topic}")).ok();
            lines.lines().count() >= count
        });
        lines.lines().map(|line| line.split('\t').map(Into::into).collect()).collect()
    }

    /// A `[[kafka]]` table for the plain port.
    pub(crate) fn table(&self, topic: &str, keys: &str) -> String {
        format!("[[kafka]]\nbrokers = ['{}']\ntopic = '{topic}'\n{keys}", self.plain.address())
    }
}
