//! Who a caller is, on the gRPC and HTTP ports.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use subtle::ConstantTimeEq;

use crate::model::{Result, bail, error};
use crate::runtime::{Privilege, Tls, Users};

#[derive(Default)]
pub struct Access {
    pub users: Option<Users>,
    pub tls: Option<Arc<Tls>>,
    pub node_secret: Option<String>,
}

impl Access {
    /// `certified` says that the connection has shown a certificate of the cluster's authority.
    pub(super) async fn check(&self, headers: &HeaderMap, certified: bool, needed: Privilege) -> Result<()> {
        let authorization = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let (scheme, proof) = authorization.split_once(' ').unwrap_or_default();
        let is_secret = |secret: &String| {
            scheme.eq_ignore_ascii_case("Bearer") && bool::from(secret.as_bytes().ct_eq(proof.as_bytes()))
        };
        if certified || self.node_secret.as_ref().is_some_and(is_secret) {
            return Ok(());
        }
        let Some(users) = &self.users else {
            let knows_its_nodes = self.tls.is_some() || self.node_secret.is_some();
            return if knows_its_nodes { Privilege::Admin.check(needed) } else { Ok(()) };
        };
        let pair = BASE64_STANDARD.decode(proof).ok().and_then(|pair| String::from_utf8(pair).ok());
        let Some((name, password)) =
            pair.as_ref().filter(|_| scheme.eq_ignore_ascii_case("Basic")).and_then(|pair| pair.split_once(':'))
        else {
            match scheme.eq_ignore_ascii_case("Bearer") {
                true => bail!(Unauthenticated, "the node-secret is not this cluster's"),
                false => bail!(Unauthenticated, "this cluster needs a login; pass --user, with TABLETD_PASSWORD"),
            }
        };
        let privilege = users.privilege(&users.log_in(name, password).await?);
        privilege.ok_or_else(|| error!(Unauthenticated, "the user has just been changed"))?.check(needed)
    }
}
