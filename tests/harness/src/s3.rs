//! MinIO on loopback.

use std::fs;
use std::process::{Child, Stdio};

use super::{Cluster, http_get, tool, wait_until};

pub const S3: u32 = 50;
/// Behind the proxy of [`S3`].
pub const MINIO: u32 = 51;
/// Under this name, which resolves nowhere, MinIO takes the bucket from the host.
pub const S3_DOMAIN: &str = "s3.invalid";

pub struct Minio(Child);

impl Minio {
    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

impl Cluster {
    /// Starts the nodes on a real S3 server, which they reach through the proxy of node [`S3`].
    pub fn on_s3(self, servers: u32) -> (Cluster, Minio) {
        let (cluster, minio) = self.with_s3();
        (cluster.with_nodes(1, servers), minio)
    }

    pub fn with_s3(self) -> (Cluster, Minio) {
        let mut cluster = self;
        let (public, private) = (cluster.address(S3), cluster.address(MINIO));
        fs::create_dir_all(cluster.path("s3/bucket")).unwrap();
        let mut minio = tool("minio");
        minio
            .args(["server", "--quiet", "--address", &private, "--console-address", &cluster.address(52)])
            .arg(cluster.path("s3"));
        minio.envs([
            ("MINIO_ROOT_USER", "tester"),
            ("MINIO_ROOT_PASSWORD", "right-secret"),
            ("MINIO_DOMAIN", S3_DOMAIN),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
            ("MINIO_CALLHOME_ENABLE", "off"),
            ("CI", "true"),
        ]);
        let minio = Minio(
            minio.env("HOME", cluster.root.path()).stdout(Stdio::null()).spawn().expect("`make test` installs minio"),
        );
        wait_until("MinIO to be ready", || {
            http_get(&private, "/minio/health/cluster").is_some_and(|reply| reply.contains(" 200 "))
        });
        cluster.network.proxy(S3, &public, private);
        cluster.remote = "s3://bucket/cluster".into();
        cluster.settings.extend([
            format!("s3.endpoint=http://{public}"),
            "s3.access-key=tester".into(),
            "s3.secret-key=right-secret".into(),
        ]);
        (cluster, minio)
    }
}
