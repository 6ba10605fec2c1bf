"""The tiny value of each setting, by its name."""

WIDTH, HEADS, VOCABULARY = 64, 4, 128
PATCH, IMAGE = 4, 16  # the sides of a patch and of a fixed-size image, in pixels
PATCHES = (IMAGE // PATCH) ** 2
QUERIES = 4  # the tokens that a resampler makes of an image
FIRST_CODE, FIRST_WORD = 32, 48  # special tokens come first, then a quantiser's codes, then words

# The first pattern that matches the whole name applies. A number is an upper limit; the rest replace.
SIZES = {
    r"vocab_size(_per_layer_input)?|(unpadded|output)_vocab_size": VOCABULARY,
    r"mel_vocab_size": 16,
    r"vocab_offset": VOCABULARY - 8,
    r"image_token_offset": FIRST_CODE,
    r"audio_token_offset": FIRST_WORD,
    r"max_position_embeddings": 512,
    r".*(dropout|drop_path|layerdrop|jitter).*": 0.0,
    # Attention
    r"indexer_kv_heads": 1,
    r".*(key_value|_kv|linear_num_key)_heads|n_groups": HEADS // 2,
    r".*heads": HEADS,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r"indexer_head_dim": 32,
    r".*head_dim|d_kv|.*dim_head|query_pre_attn_scalar|ssm_state_size": 16,
    r"sliding_window(_size)?|attention_chunk_size|index_topk|indexer_budget|canvas_length": 8,
    r"index_kpool|indexer_compress_ratio": 2,
    # Widths
    r"num_filters": 8,
    r".*rank|hidden_size_per_layer_input": 16,
    r"(moe|share).*_(size|dim)|base_channels|.*latent_channels": 32,
    r".*(intermediate_size.*|ffn_dim|mlp_dim)|d_ff": 96,
    r"merged_hidden_size": 4 * WIDTH,
    r".*(hidden|input)_sizes?|d_model|(output|downsample|post_conv_.*)_channels": WIDTH,
    r".*(embed|hidden|proj|projection|input|output|_in|_out|codebook)_dims?": WIDTH,
    # Experts
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok|top_k_experts|moe_k|moe_topk": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    # Depths
    r"(en|de)coder_layers|.*_depth|num_(global|decoder|kv_shared)_layers|.*_num_(hidden_|add_)?layers": 2,
    r"depths|num_res_blocks|insert_layer_id": 1,
    r"channel_multiplier": [1, 1, 2],
    # Images
    r"patch_size": PATCH,
    r"image_size|resolution|window_size": IMAGE,
    r"max_(image|img)_size": 4 * IMAGE,
    r"num_position_embeddings|num_patches": PATCHES,
    r"mm_tokens_per_image|num_query_tokens|latent_query_num|.*_latents|max_value_projector.*": QUERIES,
    r"codebook_size|num_embeddings": FIRST_WORD - FIRST_CODE,
    r"pooling_kernel_size": 2,
    r"image_grid_pinpoints": [[IMAGE, 2 * IMAGE], [2 * IMAGE, IMAGE], [2 * IMAGE, 2 * IMAGE]],
    r"projector_patch_to_query_dict": {PATCHES: QUERIES},
}

# Some defaults leave these at None although the model reads them.
REQUIRED = r"head_dim|indexer_(?!types).*|num_experts.*|top_k_experts|moe_intermediate_size"
