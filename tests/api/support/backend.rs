//! Where a test's records, files and queue are. `QUANTD_TEST_BACKEND=cluster` runs the whole suite
//! on the servers that `tests/python/support/services.py` starts.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use futures::StreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, Connection, PgConnection, SqliteConnection};
use tempfile::TempDir;

pub struct Backend {
    pub home: TempDir,
    /// In a cluster, the name of this test's own database, prefix and stream.
    pub cluster: Option<String>,
}

/// `QUANTD_TEST_BINARY` points the tests at another build, such as one copied to a GPU host.
pub fn quantd() -> Command {
    let built = option_env!("CARGO_BIN_EXE_quantd").map(String::from);
    Command::new(env::var("QUANTD_TEST_BINARY").ok().or(built).expect("set QUANTD_TEST_BINARY"))
}

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| {
        panic!("{name} is not set; run this under tests/python/support/services.py")
    })
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

impl Backend {
    pub fn chosen() -> Self {
        match env::var("QUANTD_TEST_BACKEND").as_deref() {
            Ok("cluster") => Self::cluster(),
            Ok("embedded") | Err(_) => Self::embedded(),
            Ok(other) => panic!("unknown QUANTD_TEST_BACKEND `{other}`"),
        }
    }

    pub fn embedded() -> Self {
        Self { home: TempDir::new().unwrap(), cluster: None }
    }

    pub fn cluster() -> Self {
        let name = format!("test_{}", uuid::Uuid::now_v7().simple());
        block_on(async {
            let url = format!("{}/postgres", setting("QUANTD_TEST_POSTGRES"));
            let mut connection = PgConnection::connect(&url).await.unwrap();
            let create = sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {name}")));
            create.execute(&mut connection).await.unwrap();
        });
        Self { cluster: Some(name), ..Self::embedded() }
    }

    pub fn data_dir(&self) -> PathBuf {
        self.home.path().join("my dätä?")
    }

    /// A quantd command with this backend's settings.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = quantd();
        command.args(arguments).env("QUANTD_DATA_DIR", self.data_dir());
        command.envs([
            ("QUANTD_LISTEN", "127.0.0.1:0"),
            ("QUANTD_DEVICE", "cpu"),
            ("QUANTD_LEASE", "6s"),
        ]);
        if let Some(name) = &self.cluster {
            command.envs([
                ("QUANTD_DATABASE_URL", format!("{}/{name}", setting("QUANTD_TEST_POSTGRES"))),
                ("QUANTD_STORE_URL", format!("s3://{}/{name}", setting("QUANTD_TEST_BUCKET"))),
                ("QUANTD_QUEUE_URL", format!("{}/{name}", setting("QUANTD_TEST_NATS"))),
            ]);
        }
        command
    }

    /// Runs `quantd keys`, and returns what it prints.
    pub fn keys(&self, arguments: &[&str]) -> String {
        let output = self.command(&["keys"]).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// Runs statements on the database.
    pub fn execute(&self, statements: String) {
        let statements = sqlx::raw_sql(AssertSqlSafe(statements));
        block_on(async {
            if let Some(name) = &self.cluster {
                let url = format!("{}/{name}", setting("QUANTD_TEST_POSTGRES"));
                statements.execute(&mut PgConnection::connect(&url).await.unwrap()).await.unwrap();
                return;
            }
            let file = SqliteConnectOptions::new().filename(self.data_dir().join("quantd.db"));
            let mut connection = SqliteConnection::connect_with(&file).await.unwrap();
            statements.execute(&mut connection).await.unwrap();
        });
    }

    /// Returns the store, and its folder of blobs.
    fn store(&self) -> (Box<dyn ObjectStore>, Key) {
        let Some(name) = &self.cluster else {
            return (
                Box::new(LocalFileSystem::new_with_prefix(self.data_dir()).unwrap()),
                "blobs".into(),
            );
        };
        let store = AmazonS3Builder::from_env().with_bucket_name(setting("QUANTD_TEST_BUCKET"));
        let store = store.with_access_key_id(setting("AWS_ACCESS_KEY_ID")).with_allow_http(true);
        (Box::new(store.build().unwrap()), format!("{name}/blobs").into())
    }

    pub fn stored_files(&self) -> usize {
        if self.cluster.is_none() {
            return std::fs::read_dir(self.data_dir().join("blobs")).unwrap().count();
        }
        let (store, blobs) = self.store();
        block_on(store.list(Some(&blobs)).map(Result::unwrap).count())
    }

    /// Replaces the oldest blob that has this content, or with `None` removes it.
    pub fn damage(&self, content: &[u8], replacement: Option<Vec<u8>>) {
        let (store, blobs) = self.store();
        block_on(async {
            let mut all: Vec<_> = store.list(Some(&blobs)).map(Result::unwrap).collect().await;
            all.sort_by(|a, b| a.location.cmp(&b.location));
            for blob in all.iter().filter(|blob| blob.size == content.len() as u64) {
                if store.get(&blob.location).await.unwrap().bytes().await.unwrap() == content {
                    return match replacement {
                        Some(bytes) => drop(store.put(&blob.location, bytes.into()).await.unwrap()),
                        None => store.delete(&blob.location).await.unwrap(),
                    };
                }
            }
            panic!("no blob has this content");
        });
    }

    pub fn flip(&self, content: &[u8], offset: usize) {
        let mut flipped = content.to_vec();
        flipped[offset] ^= 0x10;
        self.damage(content, Some(flipped));
    }
}

/// The message of a command that has to fail.
pub fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}
