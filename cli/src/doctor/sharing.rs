//! Whether this process can map the memory of the nodes on its machine.

use std::io::ErrorKind;

use shardwell::{Admin, Transport};

use super::finding::{Finding, State, amiss, fine};

pub(super) async fn nodes(admin: &Admin, transport: Transport, has_rdma: bool) -> Vec<Finding> {
    let network = match transport {
        Transport::Rdma => "RDMA",
        Transport::Auto if has_rdma => "RDMA or TCP",
        _ => "TCP",
    };
    let finding = |(node, mapped): (String, std::io::Result<()>)| {
        let check = format!("shared memory of {node}");
        let (cause, remedy) = match mapped {
            _ if transport != Transport::Auto => {
                ("the transport is not auto".into(), "Leave out --transport and SHARDWELL_TRANSPORT.")
            }
            Ok(()) => return fine(&check, "mapped".into()),
            Err(error) => (
                error.to_string(),
                match error.kind() {
                    ErrorKind::NotFound => {
                        "Mount one directory of the host at /run/shardwell, or where SHARDWELL_SOCKET_DIR says, both \
                         here and for the node. The node must be able to write there when it starts."
                    }
                    // A node hangs up on a user that it does not admit.
                    ErrorKind::PermissionDenied
                    | ErrorKind::UnexpectedEof
                    | ErrorKind::ConnectionReset
                    | ErrorKind::BrokenPipe => {
                        "Run as the node's user, or give the cluster a token and the node --any-user."
                    }
                    _ => {
                        "Check that the node runs, and that this process has descriptors and address space to spare."
                    }
                },
            ),
        };
        let detail = format!("the node is on this machine, but is reached over {network}: {cause}");
        amiss(&check, State::Warning, detail, remedy)
    };
    // A leader that has just been lost shows in the other findings.
    admin.map_nodes_on_this_machine().await.unwrap_or_default().into_iter().map(finding).collect()
}
