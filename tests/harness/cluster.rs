//! A Ballista scheduler and its executors, on the S3 store that `deploy/services.sh start` exports.

use super::{Launch, Server, eventually};

pub struct Cluster {
    pub scheduler: Server,
    pub executors: Vec<Server>,
}

fn store() -> String {
    let variable = |name| {
        std::env::var(name)
            .unwrap_or_else(|_| panic!("{name} is not set: eval \"$(deploy/services.sh start)\""))
    };
    // The processes inherit these. Without them they would turn to Amazon.
    for name in ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] {
        variable(name);
    }
    variable("DOVETAIL_STORE")
}

impl Cluster {
    pub fn start(executors: usize) -> Self {
        let scheduler = Launch::new("cluster scheduler").flag("--executor-timeout", "15s").start();
        let mut cluster = Self { scheduler, executors: Vec::new() };
        for _ in 0..executors {
            cluster.executors.push(cluster.executor().start());
        }
        cluster
    }

    pub fn executor(&self) -> Launch {
        let launch = Launch::new("cluster executor").flag("--store", &store()).flag("--slots", "2");
        launch.flag("--ballista", self.scheduler.url())
    }

    /// An executor whose log shows the tasks that it takes and ends.
    pub fn watched_executor(&self) -> Server {
        self.executor().flag("--log", "ballista_executor=info").start()
    }

    /// How often the executor has logged `text`.
    pub fn logged(executor: &Server, text: &str) -> usize {
        std::fs::read_to_string(executor.folder().join("stderr")).unwrap().matches(text).count()
    }

    #[track_caller]
    pub fn await_log(executor: &Server, text: &str, times: usize) {
        eventually(&format!("the log has {text:?}"), || Self::logged(executor, text) >= times);
    }

    /// A server that computes on this cluster, in a namespace of its own.
    pub fn server(&self) -> Launch {
        let namespace = uuid::Uuid::new_v4().simple().to_string();
        let launch = Launch::serve().flag("--store", &store()).flag("--namespace", &namespace);
        launch.flag("--ballista", self.scheduler.url())
    }
}
