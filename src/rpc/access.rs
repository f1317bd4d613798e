//! Who a caller is, on the gRPC and HTTP ports.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use subtle::ConstantTimeEq;

use super::Doors;
use super::listener::{Certificate, Peer};
use crate::model::{Error, Result, bail};
use crate::runtime::{Login, Privilege, Tls, Users};
use crate::service::{Caller, Service};

#[derive(Default)]
pub struct Access {
    pub users: Option<Arc<Users>>,
    pub tls: Option<Arc<Tls>>,
    pub node_secret: Option<String>,
}

impl Doors {
    /// Gives a pass too if the caller is a user, whose rights can change while a call runs.
    pub(super) async fn identify(
        &self,
        (headers, Peer { certificate, host }): (&HeaderMap, &Peer),
        (door, method): (&'static str, &'static str),
        suffices: Privilege,
    ) -> Result<(Arc<Caller>, Option<Pass>)> {
        let (role, allowed) = (Privilege::Member, Default::default());
        let mut caller = Caller { user: None, role, host: *host, door, method, suffices, allowed };
        let proven = match certificate {
            Certificate::OfNode => {
                caller.role = Privilege::Node;
                Ok(None)
            }
            _ => self.check_header(headers, &mut caller).await,
        };
        let admitted =
            proven.map_err(|error| caller.refused(error)).and_then(|login| self.service.admit(&caller).map(|()| login));
        let login = match certificate {
            // The caller may be a node that the settings have left out.
            Certificate::OfOther(mismatch) => admitted.map_err(|e| e.context(mismatch))?,
            _ => admitted?,
        };
        let (caller, service) = (Arc::new(caller), self.service.clone());
        let pass = |((login, password), users)| Pass { users, service, login, password, caller: caller.clone() };
        let pass = login.zip(self.access.users.clone()).map(pass);
        Ok((caller, pass))
    }

    /// Fills in the caller's name and role. Gives a user's login and password.
    async fn check_header(&self, headers: &HeaderMap, caller: &mut Caller) -> Result<Option<(Login, String)>> {
        let Access { users, tls, node_secret } = &*self.access;
        let authorization = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let (scheme, proof) = authorization.split_once(' ').unwrap_or_default();
        let is_secret = |secret: &String| {
            scheme.eq_ignore_ascii_case("Bearer") && bool::from(secret.as_bytes().ct_eq(proof.as_bytes()))
        };
        if node_secret.as_ref().is_some_and(is_secret) {
            caller.role = Privilege::Node;
            return Ok(None);
        }
        let Some(users) = users else {
            let knows_its_nodes = tls.is_some() || node_secret.is_some();
            caller.role = if knows_its_nodes { Privilege::Admin } else { caller.suffices.max(Privilege::Admin) };
            return Ok(None);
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
        caller.user = Some(name.into());
        let login = users.log_in(name, password, self.service.router.routes.rights()).await?;
        caller.role = login.privilege;
        Ok(Some((login, password.into())))
    }
}

/// A user's leave to make one call. It lasts as long as the same call would be let in anew.
pub(super) struct Pass {
    users: Arc<Users>,
    service: Arc<Service>,
    login: Login,
    password: String,
    caller: Arc<Caller>,
}

impl Pass {
    /// Drops `work` unfinished if the pass lapses. `work` stands still while that is in doubt.
    pub async fn while_valid<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let (mut work, mut rights) = (std::pin::pin!(work), self.service.router.routes.rights());
        loop {
            if let Err(refusal) = self.service.permit_again(&self.caller) {
                // A user's ACLs go with the user, and that is then the cause to name.
                self.renew().await?;
                return Err(refusal.context("an ACL was removed during the call"));
            }
            tokio::select! {
                biased;
                () = self.users.until_changed(&self.login, rights.clone()) => {}
                Ok(()) = rights.changed() => continue,
                done = &mut work => return Ok(done),
            }
            self.renew().await?;
        }
    }

    /// A new hash may be of the same password, as after a change of role.
    async fn renew(&mut self) -> Result<()> {
        let login = self.users.log_in(&self.login.name, &self.password, self.service.router.routes.rights()).await;
        let needed = self.caller.suffices.min(self.caller.role);
        let refused = |e: Error| self.caller.refused(e.context("the user was changed or removed during the call"));
        self.login = login.and_then(|login| login.privilege.check(needed).map(|()| login)).map_err(refused)?;
        Ok(())
    }
}
