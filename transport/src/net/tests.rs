use std::sync::Arc;

use tokio::{io::AsyncReadExt, task::JoinSet};

use super::*;

fn credentials(token: Option<&str>, tls: bool) -> Credentials {
    Credentials {
        tokens: token.map(|text| Followed::fixed(vec![Token::new(text).unwrap()])),
        grants: None,
        tls: tls.then(|| Followed::fixed(Tls::without_certificates().unwrap())),
    }
}

/// Says `in` to whoever gets in.
async fn server(credentials: Credentials) -> (Arc<InProcess>, JoinSet<()>) {
    let (network, mut tasks) = (Arc::new(InProcess::default()), JoinSet::new());
    let welcome = async |_, mut stream: BoxStream| send(&mut stream, b"in").await;
    tasks.spawn(serve(network.listen("server:1").await.unwrap(), credentials, &[Service::Data], welcome));
    (network, tasks)
}

async fn enter(network: &Arc<InProcess>, address: &str, credentials: Credentials) -> io::Result<u16> {
    dial(&Guarded(network.clone(), credentials), address, Service::Data).await?.0.read_u16().await
}

#[tokio::test]
async fn only_equal_credentials_get_in() {
    let kinds = [(None, false), (Some("a"), false), (Some("b"), false), (Some("a"), true), (Some("b"), true)];
    for theirs in kinds {
        let (network, _server) = server(credentials(theirs.0, theirs.1)).await;
        for ours in kinds {
            match enter(&network, "server:1", credentials(ours.0, ours.1)).await {
                Ok(word) => assert_eq!((ours, &word.to_be_bytes()), (theirs, b"in")),
                Err(error) => assert!(ours != theirs && is_denied(&error), "{ours:?} {theirs:?}: {error}"),
            }
        }
    }
}

#[tokio::test]
async fn a_party_that_ends_tls_in_the_middle_cannot_pass_the_proofs_on() {
    let (network, _server) = server(credentials(Some("a"), true)).await;
    let mut middle = network.listen("middle:1").await.unwrap();
    let relay = async {
        let mut near = Listener::accept(&mut *middle).await.unwrap();
        let (mut far, mut hello) = (network.connect("server:1").await.unwrap(), [0; 46]);
        near.read_exact(&mut hello).await.unwrap();
        send(&mut far, &hello).await.unwrap();
        far.read_exact(&mut hello).await.unwrap();
        send(&mut near, &hello).await.unwrap();
        let tls = Tls::without_certificates().unwrap();
        let (mut near, mut far) = (tls.accept(near).await.unwrap().0, tls.connect(far, "").await.unwrap().0);
        tokio::io::copy_bidirectional(&mut near, &mut far).await.ok();
    };
    let (entered, ()) = tokio::join!(enter(&network, "middle:1", credentials(Some("a"), true)), relay);
    assert!(is_denied(&entered.unwrap_err()));
}

#[tokio::test(start_paused = true)]
async fn silent_connections_give_way_to_a_real_one() {
    let (network, _server) = server(credentials(Some("a"), false)).await;
    let mut silent = Vec::new();
    for _ in 0..2000 {
        silent.push(network.connect("server:1").await.unwrap());
    }
    enter(&network, "server:1", credentials(Some("a"), false)).await.unwrap();
    let is_open = |stream: &mut BoxStream| {
        futures::FutureExt::now_or_never(tokio::task::unconstrained(stream.read_u8())).is_none()
    };
    assert!((1..=256).contains(&silent.iter_mut().map(is_open).filter(|open| *open).count()));
}
