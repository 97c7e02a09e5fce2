//! What becomes of each flag of `mooncake_master` 0.3.13.

pub enum Treatment {
    /// It has a meaning here.
    Used,
    /// It tunes something that Shardwell does in its own way, or something that is refused.
    Needless,
    /// Ignoring it would break a promise, so it must be off or empty. With what to do instead.
    Refused(&'static str),
    /// Refused on the command line. A file that has it still opens, with a warning.
    Unsupported(&'static str),
}

use Treatment::*;

const REPLICATE: &str = "start 3 masters with --peers, which needs no etcd";

/// Names are separated by spaces. A switch, which needs no value, ends in `?`.
const FLAGS: &[(Treatment, &str)] = &[
    (
        Used,
        "rpc_address rpc_port port config_path metrics_host metrics_port enable_http_metadata_server? \
         http_metadata_server_host http_metadata_server_port default_kv_lease_ttl default_kv_soft_pin_ttl client_ttl \
         client_live_ttl_sec allow_evict_soft_pinned_objects? enable_kv_events? kv_events_bind_endpoint \
         kv_events_backend_id",
    ),
    // Eviction and placement. The first two have a meaning when together they switch eviction off.
    (
        Needless,
        "eviction_high_watermark_ratio eviction_ratio allocation_strategy memory_allocator max_kv_soft_pin_ttl \
         put_start_discard_timeout_sec put_start_release_timeout_sec enable_multi_tenants? \
         tenant_quota_connector_type mmap_arena_pool_size use_mmap_arena_allocator? \
         dynamic_replication_admission_qps_threshold dynamic_replication_heat_window_seconds \
         dynamic_replication_max_memory_replicas",
    ),
    // Disks and other tiers.
    (
        Needless,
        "enable_offload? offload_cap_ratio offload_force_evict? offload_on_evict? offloading_queue_limit \
         promotion_admission_threshold promotion_max_per_heartbeat promotion_on_hit? promotion_queue_limit \
         enable_disk_eviction? global_file_segment_size cxl_path cxl_size nof_eviction_high_watermark_ratio \
         nof_eviction_ratio nof_heartbeat_failures_threshold nof_heartbeat_interval_sec \
         nof_heartbeat_probe_timeout_ms",
    ),
    // Snapshots and standby masters.
    (
        Needless,
        "enable_snapshot? enable_snapshot_restore? snapshot_backup_dir snapshot_catalog_backend_connstring \
         snapshot_catalog_backend_type snapshot_catalog_store_connstring snapshot_catalog_store_type \
         snapshot_child_timeout_seconds snapshot_interval_seconds snapshot_object_store_type \
         snapshot_payload_backend_type snapshot_payload_store_type snapshot_retention_count cluster_id \
         ha_backend_type batch_oplog_retry_timeout_sec oplog_batch_max_entries oplog_poll_interval_ms pod_name \
         pod_namespace",
    ),
    // Requests, tasks and events.
    (
        Needless,
        "rpc_thread_num max_threads rpc_conn_timeout_seconds rpc_enable_tcp_no_delay? max_retry_attempts \
         max_total_finished_tasks max_total_pending_tasks max_total_processing_tasks pending_task_timeout_sec \
         processing_task_timeout_sec kv_events_additional_salt \
         kv_events_block_size kv_events_dp_rank kv_events_emit_legacy_compat? kv_events_emit_object_key? \
         kv_events_lora_name kv_events_model_name kv_events_queue_capacity kv_events_tenant_id",
    ),
    // Logging.
    (
        Needless,
        "enable_metric_reporting? v vmodule minloglevel stderrthreshold logtostderr? alsologtostderr? \
         colorlogtostderr? alsologtoemail logemaillevel logmailer log_dir log_link log_prefix? log_backtrace_at \
         logbuflevel logbufsecs logfile_mode max_log_size drop_log_memory? stop_logging_if_full_disk? \
         symbolize_stacktrace? undefok",
    ),
    (Refused(REPLICATE), "enable_ha? etcd_endpoints ha_backend_connstring"),
    (Refused("give each node a disk of its own, with --disk or ssd_offload_path"), "root_fs_dir"),
    (Refused("nodes lend DRAM only"), "enable_cxl?"),
    (Unsupported(REPLICATE), "enable_oplog?"),
    (Unsupported("give the interface's address as rpc_address"), "rpc_interface"),
    (Unsupported("give each node a --disk-size"), "quota_bytes"),
    (Unsupported("use `shardwell quota`"), "tenant_quota_connector_uri"),
    (Unsupported("give replica_num with each put"), "dynamic_replication_mode"),
    (Unsupported("engines remove their own metadata"), "enable_metadata_cleanup_on_timeout?"),
    (Unsupported("use config_path"), "flagfile fromenv tryfromenv"),
];

fn find(name: &str) -> Option<(&'static Treatment, bool)> {
    FLAGS.iter().find_map(|(treatment, names)| {
        let listed = names.split(' ').find(|listed| listed.trim_end_matches('?') == name)?;
        Some((treatment, listed.ends_with('?')))
    })
}

pub fn treatment(name: &str) -> Option<&'static Treatment> {
    find(name).map(|(treatment, _)| treatment)
}

pub fn is_switch(name: &str) -> bool {
    find(name).is_some_and(|(_, is_switch)| is_switch)
}
