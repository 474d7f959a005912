"""Names that LLaMA-Factory and transformers configs may hold besides our own options."""

RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "new_special_tokens": "add_special_tokens",
    "use_liger_kernel": "enable_liger_kernel",
    "image_dir": "media_dir",
    "image_resolution": "image_max_pixels",
    "video_resolution": "video_max_pixels",
}

TRANSLATED: dict[str, object] = {
    "warmup_ratio": float,
    "shuffle_for_sequence_parallel": bool,
    "deepspeed_config": str,
    "data_shared_file_system": bool,
    "train_mm_proj_only": bool,
}
"""Old options that become other options, with their types."""

BYPASSED = {
    "neftune_noise_alpha": "its noise is scaled by the length of a rank's shard, so results would depend on the layout",
    "auto_find_batch_size": "ranks would not agree on a batch size; set per_device_train_batch_size",
    "parallelism_config": "sequence_parallel_size lays the ranks out",
    "torch_compile": "the shapes change with every micro-batch",
    "torch_compile_backend": "the shapes change with every micro-batch",
    "torch_compile_mode": "the shapes change with every micro-batch",
    "do_predict": "this tool does not generate text; load the saved model in transformers",
    "average_tokens_across_devices": "the loss is always the mean over all labelled tokens of a step",
    "use_cache": "training keeps no key-value cache",
    "liger_kernel_config": "enable_liger_kernel chooses the kernels that fit",
    "dataloader_in_order": "the ranks of a group must see the same batches in the same order",
    "label_names": "labels come from the template",
    "length_column_name": "lengths come from the tokenised samples",
    "include_for_metrics": "evaluation keeps no predictions",
    "batch_eval_metrics": "evaluation keeps no predictions",
    "enable_jit_checkpoint": "SIGTERM always saves, at a step that all ranks agree on",
}
"""`TrainingArguments` fields that we cannot honour, with the reason. Each is refused unless it holds its default."""

# fmt: off
LACKING: dict[str, object] = {
    # data
    "ignore_pad_token_for_loss": True,
    # adapters
    "adapter_folder": None, "pissa_init": False, "pissa_convert": False,
    "use_llama_pro": False, "quantization_device_map": None,
    # preferences
    "pref_bco_weight": 0.0, "ref_model_adapters": None, "ref_model_quantization_bit": None, "ld_alpha": None,
    # images, video and sound
    "use_audio_in_video": False,
    # optimizers and losses
    "use_galore": False, "use_apollo": False, "use_badam": False, "use_adam_mini": False, "use_muon": False,
    "use_asft_loss": False, "use_eaft_loss": False,
    # model loading
    "new_special_tokens_config": None, "init_special_tokens": "noise_init", "shift_attn": False,
    "mixture_of_depths": None, "upcast_layernorm": False, "upcast_lmhead_output": False,
    "hf_hub_token": None, "ms_hub_token": None, "om_hub_token": None,
    # other engines
    "use_mca": False, "use_hyper_parallel": False, "use_kt": False, "ray_num_workers": 1, "ray_init_kwargs": None,
    "master_addr": None, "master_port": None, "fp8": False,
    # logging and profiling
    "use_swanlab": False, "enable_torch_profiler": False,
    "profile_modules": None,
    # generation
    "predict_with_generate": False,
    # export
    "infer_dtype": "auto", "export_quantization_bit": None, "export_legacy_format": False, "export_hub_model_id": None,
    # gone from transformers
    "save_safetensors": True, "group_by_length": False,
}
"""Upstream options that we do not have, with their defaults. Each is refused unless it holds its default."""

WITHOUT_EFFECT: dict[str, object] = {
    # generation and serving
    "eval_num_beams": None, "generation_max_length": None, "generation_num_beams": None, "generation_config": None,
    "do_sample": True, "temperature": 0.95, "top_p": 0.7, "top_k": 50, "num_beams": 1, "max_length": 1024,
    "max_new_tokens": 1024, "repetition_penalty": 1.0, "length_penalty": 1.0, "skip_special_tokens": True,
    "infer_backend": "huggingface", "use_kv_cache": True, "vllm_maxlen": 4096, "vllm_gpu_util": 0.7,
    "vllm_enforce_eager": False, "vllm_max_lora_rank": 32, "vllm_config": None, "sglang_maxlen": 4096,
    "sglang_mem_fraction": 0.7, "sglang_tp_size": -1, "sglang_config": None, "sglang_lora_backend": "triton",
    # model loading, and what transformers never read
    "use_fast_tokenizer": True, "low_cpu_mem_usage": True, "offload_folder": "offload", "print_param_status": False,
    "sortish_sampler": False,
    # faster kernels and figures of speed, of which a run has its own
    "use_v1_kernels": False, "use_unsloth": False, "include_effective_tokens_per_second": False,
    "include_tokens_per_second": False,
    # of stages that we refuse
    "kto_chosen_weight": 1.0, "kto_rejected_weight": 1.0, "ppo_buffer_size": 1, "ppo_epochs": 4,
    "ppo_score_norm": False, "ppo_target": 6.0, "ppo_whiten_rewards": False, "reward_model": None,
    "reward_model_adapters": None, "reward_model_quantization_bit": None, "reward_model_type": "lora",
    # of features whose switch we refuse
    "pissa_iter": 16, "module_dropout": 0.0, "oft_rank": 0, "oft_block_size": 32,
    "oft_target": "all", "audio_sampling_rate": 16000, "galore_target": "all", "galore_rank": 16,
    "galore_update_interval": 200, "galore_scale": 2.0, "galore_proj_type": "std", "galore_layerwise": False,
    "apollo_target": "all", "apollo_rank": 16, "apollo_update_interval": 200, "apollo_scale": 32.0,
    "apollo_proj": "random", "apollo_proj_type": "std", "apollo_scale_type": "channel", "apollo_layerwise": False,
    "apollo_scale_front": False, "badam_mode": "layer", "badam_start_block": None, "badam_switch_mode": "ascending",
    "badam_switch_interval": 50, "badam_update_ratio": 0.05, "badam_mask_mode": "adjacent", "badam_verbose": 0,
    "asft_alpha": 0.1, "eaft_alpha": 1.0, "hyper_parallel_args": None, "kt_weight_path": None,
    "kt_expert_checkpoint_path": None, "kt_use_lora_experts": None, "kt_lora_expert_num": None,
    "kt_lora_expert_intermediate_size": None, "fp8_backend": "auto", "fp8_enable_fsdp_float8_all_gather": False,
    "swanlab_project": "llamafactory", "swanlab_workspace": None, "swanlab_run_name": None, "swanlab_mode": "cloud",
    "swanlab_api_key": None, "swanlab_logdir": None, "swanlab_lark_webhook_url": None, "swanlab_lark_secret": None,
    "profiler_output_dir": None, "profiler_wait_steps": 1, "profiler_warmup_steps": 1, "profiler_active_steps": 1,
    "profiler_repeat": 1, "profiler_record_shapes": True, "profiler_profile_memory": True, "profiler_with_stack": True,
    "export_quantization_dataset": None, "export_quantization_nsamples": 128, "export_quantization_maxlen": 1024,
}
"""Upstream options that would not change a run's result there either, with their defaults. They get one notice."""
# fmt: on
