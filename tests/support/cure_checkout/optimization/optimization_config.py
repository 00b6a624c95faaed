"""The settings of a small trainer in CURE's shape. A test adds its own lines to a copy."""

pretrained_model = "unset"
optimized_model_name = "optimized"
train_dataset, eval_dataset = "sums", "more_sums"
total_steps, eval_interval, save_interval = 2, 1, 2
separate_training = True
total_num_nodes = 2
actor_learning_rate = 3e-3
gpu_groups = [[0]]
eval_k_code = eval_k_case = eval_num_chunks = eval_max_test = 2
eval_scale_tuple_list, eval_no_example = [(2, 2)], True
