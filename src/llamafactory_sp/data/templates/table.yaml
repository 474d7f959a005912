# The chat formats that LLaMA-Factory 0.9.5 knows by these names. `Template` in table.py explains the keys.
# An entry with `like` gives only what differs from that one.

aeva:
  like: glm4_7
  default_system: "You are an AI assistant named Aeva created by Zongzhi Lou. Your answer should be friendly, unbiased, faithful, informative and detailed."
alpaca:
  user: "### Instruction:\n{text}\n\n"
  header: "### Response:\n"
  assistant: "{text}{eos}\n\n"
  default_system: "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
bailing:
  system: "<role>SYSTEM</role>{text}"
  user: "<role>HUMAN</role>{text}"
  header: "<role>ASSISTANT</role>"
  assistant: "{text}"
  observation: "<role>OBSERVATION</role>{text}"
  special_tokens: ["<|endoftext|>"]
  defers_eos: true
bailing_v2:
  system: "<role>SYSTEM</role>{text}<|role_end|>"
  user: "<role>HUMAN</role>{text}<|role_end|>"
  header: "<role>ASSISTANT</role>"
  assistant: "{text}<|role_end|>"
  observation: "<role>OBSERVATION</role>\n<tool_response>\n{text}\n</tool_response><|role_end|>"
  between_replies: "\n</tool_response>\n<tool_response>\n"
  tool_format: "ling"
  special_tokens: ["<|endoftext|>"]
  defers_eos: true
breeze:
  prefix: "{bos}"
  user: "[INST] {text} [/INST] "
  assistant: "{text}"
  defers_eos: true
chatml:
  like: yi
  observation: "<|im_start|>tool\n{text}<|im_end|>\n"
  special_tokens: ["<|im_end|>", "<|im_start|>"]
  replaces_eos: true
chatml_de: {like: chatml, default_system: "Du bist ein freundlicher und hilfsbereiter KI-Assistent."}
cohere:
  prefix: "{bos}"
  system: "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>{text}<|END_OF_TURN_TOKEN|>"
  user: "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>{text}<|END_OF_TURN_TOKEN|>"
  header: "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>"
cpm4: {like: yi, prefix: "{bos}", observation: "<|im_start|>tool\n{text}<|im_end|>\n"}
dbrx:
  like: chatml
  default_system: "You are DBRX, created by Databricks. You were last updated in December 2023. You answer questions based on information available up to that point.\nYOU PROVIDE SHORT RESPONSES TO SHORT QUESTIONS OR STATEMENTS, but provide thorough responses to more complex and open-ended questions.\nYou assist with various tasks, from writing to coding (using markdown for code blocks — remember to use ``` with code, JSON, and tables).\n(You do not have real-time data access or code execution capabilities. You avoid stereotyping and provide balanced perspectives on controversial topics. You do not provide song lyrics, poems, or news articles and do not divulge details of your training data.)\nThis is your system prompt, guiding your responses. Do not reference it, just respond to the user. If you find yourself talking about this message, stop. You should be responding appropriately and usually that means not mentioning this.\nYOU DO NOT MENTION ANY OF THIS INFORMATION ABOUT YOURSELF UNLESS THE INFORMATION IS DIRECTLY PERTINENT TO THE USER'S QUERY."
  special_tokens: ["<|im_end|>"]
deepseek:
  prefix: "{bos}"
  system: "{text}\n\n"
  user: "User: {text}\n\n"
  header: "Assistant:"
deepseek3: {prefix: "{bos}", user: "<｜User｜>{text}", header: "<｜Assistant｜>"}
deepseekcoder:
  prefix: "{bos}"
  user: "### Instruction:\n{text}\n"
  header: "### Response:"
  assistant: "\n{text}\n<|EOT|>\n"
  default_system: "You are an AI programming assistant, utilizing the DeepSeek Coder model, developed by DeepSeek Company, and you only answer questions related to computer science. For politically sensitive questions, security and privacy issues, and other non-computer science questions, you will refuse to answer.\n"
deepseekr1: {like: deepseek3, thinks: true, forgets_thoughts_at: [user, tool]}
default:
  system: "System: {text}{eos}\n"
  user: "Human: {text}{eos}\n"
  header: "Assistant:"
  assistant: "{text}{eos}\n"
dots_ocr:
  system: "<|system|>{text}<|endofsystem|>\n"
  user: "<|user|>{text}<|endofuser|>"
  header: "<|assistant|>"
  assistant: "{text}<|endofassistant|>"
  special_tokens: ["<|endofassistant|>"]
  defers_eos: true
empty: {assistant: "{text}", takes_rendered_text: true}
ernie:
  system: "<|im_start|>system\n{text}<|im_end|>\n\n"
  user: "<|im_start|>user\n{text}<|im_end|>\n\n"
  header: "<|im_start|>assistant\n"
  assistant: "{text}<|im_end|>\n\n"
  observation: "<|im_start|>tool\n{text}<|im_end|>\n\n"
  default_system: "<global_setting>\nthink_mode=True\n</global_setting>"
  special_tokens: ["<|im_end|>"]
ernie_nothink:
  prefix: "<|begin_of_sentence|>"
  system: "{text}\n"
  user: "User: {text}\n"
  header: "Assistant: "
  assistant: "{text}<|end_of_sentence|>"
  special_tokens: ["<|end_of_sentence|>"]
ernie_vl:
  system: "{text}\n"
  user: "User: {text}"
  assistant: "\nAssistant: {text}<|end_of_sentence|>"
  thinks: true
  special_tokens: ["<|end_of_sentence|>"]
  replaces_eos: true
exaone:
  system: "[|system|]{text}[|endofturn|]\n"
  user: "[|user|]{text}\n"
  header: "[|assistant|]"
  assistant: "{text}{eos}\n"
falcon:
  user: "User: {text}\n"
  header: "Falcon:"
  assistant: "{text}\n"
  defers_eos: true
falcon_h1:
  like: yi
  prefix: "{bos}"
  observation: "<|im_start|>tool\n{text}<|im_end|>\n"
  special_tokens: ["<|im_end|>", "<|end_of_text|>"]
fewshot: {assistant: "{text}\n\n", defers_eos: true}
gemma:
  prefix: "{bos}"
  system: "{text}\n\n"
  user: "<start_of_turn>user\n{text}<end_of_turn>\n"
  header: "<start_of_turn>model\n"
  assistant: "{text}<end_of_turn>\n"
  observation: "<start_of_turn>tool\n{text}<end_of_turn>\n"
  system_in_user: true
  special_tokens: ["<end_of_turn>"]
  replaces_eos: true
gemma2:
  like: gemma
  special_tokens: ["<eos>", "<end_of_turn>"]
  replaces_eos: false
  defers_eos: true
gemma3: {like: gemma}
gemma3n: {like: gemma3}
gemma4:
  prefix: "{bos}"
  system: "<|turn>system\n<|think|>{text}<turn|>\n"
  user: "<|turn>user\n{text}<turn|>\n"
  header: "<|turn>model\n"
  assistant: "{text}<turn|>\n"
  call: "<|tool>{text}<tool|>"
  observation: "<|turn>tool\n{text}<turn|>\n"
  default_system: "You are a helpful assistant."
  tool_format: "gemma4"
  thinks: true
  thought: ["<|channel>thought\n", "<channel|>"]
  special_tokens: ["<turn|>"]
  replaces_eos: true
gemma4n: {like: gemma4}
glm4:
  prefix: "[gMASK]<sop>"
  system: "<|system|>\n{text}"
  user: "<|user|>\n{text}"
  header: "<|assistant|>"
  assistant: "\n{text}"
  call: "{text}"
  observation: "<|observation|>\n{text}"
  tool_format: "glm4"
  special_tokens: ["<|user|>", "<|observation|>"]
  defers_eos: true
glm4_5v: {like: glm4_moe, special_tokens: ["<|user|>", "<|observation|>", "</answer>"]}
glm4_7: {like: glm4_moe, thought: ["<think>", "</think>"], empty_thought: "</think>"}
glm4_moe: {like: glm4, tool_format: "glm4_moe", thinks: true}
glm4v: {like: glm4_5v, tool_format: "glm4"}
glm_ocr: {like: glm4}
glmz1: {like: glm4, thinks: true, forgets_thoughts_at: [user, tool]}
gpt_oss:
  system: "<|start|>system<|message|>{text}<|end|>"
  user: "<|start|>user<|message|>{text}<|end|>"
  header: "<|start|>assistant"
  assistant: "{text}"
  default_system: "You are ChatGPT, a large language model trained by OpenAI."
  thinks: true
  thought: ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"]
  defers_eos: true
granite3:
  system: "<|start_of_role|>system<|end_of_role|>{text}<|end_of_text|>\n"
  user: "<|start_of_role|>user<|end_of_role|>{text}<|end_of_text|>\n"
  header: "<|start_of_role|>assistant<|end_of_role|>"
  assistant: "{text}<|end_of_text|>\n"
granite3_vision:
  system: "<|system|>\n{text}\n"
  user: "<|user|>\n{text}\n"
  header: "<|assistant|>\n"
  default_system: "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, detailed, and polite answers to the user's questions."
granite4:
  like: granite3
  observation: "<|start_of_role|>tool<|end_of_role|>{text}<|end_of_text|>\n"
  reply_header: "<|start_of_role|>assistant\n"
  default_system: "You are Granite, developed by IBM. You are a helpful AI assistant."
  special_tokens: ["<|end_of_text|>"]
hunyuan:
  prefix: "<|startoftext|>"
  system: "{text}<|extra_4|>"
  user: "{text}<|extra_0|>"
  assistant: "{text}<|eos|>"
  special_tokens: ["<|eos|>"]
hunyuan_small:
  prefix: "<｜hy_begin▁of▁sentence｜>"
  system: "{text}<｜hy_place▁holder▁no▁3｜>"
  user: "<｜hy_User｜>{text}"
  header: "<｜hy_place▁holder▁no▁8｜>"
  assistant: "{text}<｜hy_place▁holder▁no▁2｜>"
  special_tokens: ["<｜hy_place▁holder▁no▁2｜>"]
hy3:
  prefix: "{bos}"
  user: "<｜hy_User｜>{text}"
  header: "<｜hy_Assistant｜>"
  assistant: "{text}<｜hy_eos｜>"
  thinks: true
  thought: ["<think>", "</think>"]
  special_tokens: ["<｜hy_eos｜>"]
  replaces_eos: true
index:
  system: "<unk>{text}"
  user: "reserved_0{text}"
  header: "reserved_1"
  assistant: "{text}"
  defers_eos: true
intern2:
  like: yi
  prefix: "{bos}"
  default_system: "You are an AI assistant whose name is InternLM (书生·浦语).\n- InternLM (书生·浦语) is a conversational language model that is developed by Shanghai AI Laboratory (上海人工智能实验室). It is designed to be helpful, honest, and harmless.\n- InternLM (书生·浦语) can understand and communicate fluently in the language chosen by the user such as English and 中文."
intern_s1: {like: intern2, default_system: ""}
intern_vl: {like: intern_s1, default_system: "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"}
keye_vl: {like: qwen3}
kimi_vl:
  like: moonlight
  default_system: "You are a helpful assistant"
  thinks: true
  thought: ["◁think▷", "◁/think▷"]
  replaces_eos: false
lfm2:
  like: yi
  observation: "<|im_start|>tool\n<|tool_response_start|>{text}<|tool_response_end|><|im_end|>\n"
  default_system: "You are a helpful AI assistant."
  tool_format: "lfm2"
  replaces_eos: true
lfm2_vl: {like: lfm2, default_system: "You are a helpful multimodal assistant by Liquid AI."}
llama2: {system: "<<SYS>>\n{text}\n<</SYS>>\n\n", user: "{bos}[INST] {text} [/INST]", system_in_user: true}
llama2_zh: {like: llama2, default_system: "You are a helpful assistant. 你是一个乐于助人的助手。"}
llama3:
  prefix: "{bos}"
  system: "<|start_header_id|>system<|end_header_id|>\n\n{text}<|eot_id|>"
  user: "<|start_header_id|>user<|end_header_id|>\n\n{text}<|eot_id|>"
  header: "<|start_header_id|>assistant<|end_header_id|>\n\n"
  assistant: "{text}<|eot_id|>"
  observation: "<|start_header_id|>ipython<|end_header_id|>\n\n{text}<|eot_id|>"
  tool_format: "llama3"
  special_tokens: ["<|eot_id|>", "<|eom_id|>"]
  replaces_eos: true
  text_end: "<|end_of_text|>"
llama4:
  prefix: "{bos}"
  system: "<|header_start|>system<|header_end|>\n\n{text}<|eot|>"
  user: "<|header_start|>user<|header_end|>\n\n{text}<|eot|>"
  header: "<|header_start|>assistant<|header_end|>\n\n"
  assistant: "{text}<|eot|>"
  observation: "<|header_start|>ipython<|header_end|>\n\n{text}<|eot|>"
  tool_format: "llama3"
  special_tokens: ["<|eot|>", "<|eom|>"]
  replaces_eos: true
llava: {like: vicuna}
llava_next: {like: llava}
llava_next_llama3: {like: llama3, text_end: null}
llava_next_mistral: {like: mistral}
llava_next_qwen: {like: qwen2_vl}
llava_next_video: {like: llava_next}
llava_next_video_mistral: {like: llava_next_mistral}
llava_next_video_yi: {like: yi}
llava_next_yi: {like: llava_next_video_yi}
mimo: {like: qwen3, default_system: "You are a helpful assistant."}
mimo_v2:
  like: mimo
  default_system: "You are MiMo, a helpful AI assistant engineered by Xiaomi."
  thought: ["<think>", "</think>"]
mimo_vl: {like: mimo, default_system: "You are MiMo, an AI assistant developed by Xiaomi."}
minicpm_o:
  like: yi
  default_system: "You are a helpful assistant. You can accept audio and text input and output voice and text."
minicpm_v: {like: minicpm_o, default_system: "You are a helpful assistant."}
minicpm_v_4_6: {like: minicpm_v}
minimax1:
  system: "<beginning_of_sentence>system ai_setting=assistant\n{text}<end_of_sentence>\n"
  user: "<beginning_of_sentence>user name=user\n{text}<end_of_sentence>\n"
  header: "<beginning_of_sentence>ai name=assistant\n"
  assistant: "{text}<end_of_sentence>\n"
  observation: "<beginning_of_sentence>tool name=tools\n{text}<end_of_sentence>\n"
  default_system: "You are a helpful assistant."
  tool_format: "minimax1"
  special_tokens: ["<end_of_sentence>"]
minimax2:
  system: "]~!b[]~b]system\n{text}[e~[\n"
  user: "]~b]user\n{text}[e~[\n"
  header: "]~b]ai\n"
  assistant: "{text}[e~[\n"
  observation: "]~b]tool\n<response>{text}</response>[e~[\n"
  default_system: "You are a helpful assistant. Your name is MiniMax-M2.1 and is built by MiniMax."
  tool_format: "minimax2"
  thinks: true
  special_tokens: ["[e~["]
ministral:
  prefix: "{bos}"
  system: "{text}\n\n"
  user: "[INST]{text}[/INST]"
  call: "[TOOL_CALLS]{text}{eos}"
  observation: "[TOOL_RESULTS]{\"content\": {text}}[/TOOL_RESULTS]"
  system_in_user: true
  tool_format: "mistral"
ministral3: {like: ministral}
mistral:
  prefix: "{bos}"
  system: "{text}\n\n"
  user: "[INST] {text}[/INST]"
  assistant: " {text}{eos}"
  call: "[TOOL_CALLS] {text}{eos}"
  observation: "[TOOL_RESULTS] {\"content\": {text}}[/TOOL_RESULTS]"
  system_in_user: true
  tool_format: "mistral"
mistral_small: {like: ministral, system: "[SYSTEM_PROMPT]{text}[/SYSTEM_PROMPT]", system_in_user: false}
mllama: {like: llama3, text_end: null}
moonlight:
  system: "<|im_system|>system<|im_middle|>{text}<|im_end|>"
  user: "<|im_user|>user<|im_middle|>{text}<|im_end|>"
  header: "<|im_assistant|>assistant<|im_middle|>"
  assistant: "{text}<|im_end|>"
  default_system: "You are a helpful assistant provided by Moonshot-AI."
  special_tokens: ["<|im_end|>"]
  replaces_eos: true
olmo:
  like: glm4
  prefix: "{eos}"
  system: "{text}"
  header: "<|assistant|>\n"
  assistant: "{text}{eos}"
  call: null
  observation: null
  tool_format: "default"
  special_tokens: []
  defers_eos: false
openchat: {prefix: "{bos}", user: "GPT4 Correct User: {text}{eos}", header: "GPT4 Correct Assistant:"}
openchat-3.6:
  prefix: "{bos}"
  user: "<|start_header_id|>GPT4 Correct User<|end_header_id|>\n\n{text}<|eot_id|>"
  header: "<|start_header_id|>GPT4 Correct Assistant<|end_header_id|>\n\n"
  special_tokens: ["<|eot_id|>"]
opencoder:
  like: yi
  observation: "<|im_start|>tool\n{text}<|im_end|>\n"
  default_system: "You are OpenCoder, created by OpenCoder Team."
paligemma: {prefix: "{bos}", user: "{text}\n", system_in_user: true}
paligemma_chat: {like: gemma, system: "{text}"}
phi:
  system: "<|system|>\n{text}<|end|>\n"
  user: "<|user|>\n{text}<|end|>\n"
  header: "<|assistant|>\n"
  assistant: "{text}<|end|>\n"
  special_tokens: ["<|end|>"]
  replaces_eos: true
phi4:
  system: "<|im_start|>system<|im_sep|>{text}<|im_end|>"
  user: "<|im_start|>user<|im_sep|>{text}<|im_end|>"
  header: "<|im_start|>assistant<|im_sep|>"
  assistant: "{text}<|im_end|>"
  special_tokens: ["<|im_end|>"]
  replaces_eos: true
phi4_mini:
  system: "<|system|>{text}<|end|>"
  user: "<|user|>{text}<|end|>"
  header: "<|assistant|>"
  assistant: "{text}<|end|>"
  tool_format: "phi4_mini"
  special_tokens: ["<|end|>"]
  replaces_eos: true
phi_small: {like: phi}
pixtral: {like: ministral}
qwen:
  like: qwen3_nothink
  default_system: "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
qwen2_audio: {like: yi, default_system: "You are a helpful assistant.", replaces_eos: true}
qwen2_omni: {like: qwen2_vl}
qwen2_vl: {like: qwen3_nothink, default_system: "You are a helpful assistant."}
qwen2_vl_orig: {like: qwen2_vl}
qwen3: {like: qwen3_nothink, thinks: true}
qwen3_5: {like: qwen3, tool_format: "qwen3_5", keeps_empty_thoughts: true}
qwen3_5_nothink: {like: qwen3_5, thinks: false}
qwen3_6: {like: qwen3_5}
qwen3_nothink:
  like: yi
  observation: "<|im_start|>user\n<tool_response>\n{text}\n</tool_response><|im_end|>\n"
  between_replies: "\n</tool_response>\n<tool_response>\n"
  tool_format: "qwen"
  replaces_eos: true
qwen3_omni: {like: qwen3}
qwen3_omni_nothink: {like: qwen3_nothink}
qwen3_vl: {like: qwen3_omni}
qwen3_vl_nothink: {like: qwen3_nothink}
sailor:
  system: "<|im_start|>system\n{text}<|im_end|>\n"
  user: "<|im_start|>question\n{text}<|im_end|>\n"
  header: "<|im_start|>answer\n"
  assistant: "{text}<|im_end|>\n"
  default_system: "You are an AI assistant named Sailor created by Sea AI Lab. Your answer should be friendly, unbiased, faithful, informative and detailed."
  special_tokens: ["<|im_end|>"]
seed_coder:
  system: "{bos}system\n{text}{eos}"
  user: "{bos}user\n{text}{eos}"
  header: "{bos}assistant\n"
  default_system: "You are an AI programming assistant, utilizing the Seed-Coder model, developed by ByteDance Seed, and you only answer questions related to computer science. For politically sensitive questions, security and privacy issues, and other non-computer science questions, you will refuse to answer.\n\n"
seed_oss:
  like: seed_coder
  call: "{bos}\n{text}{eos}"
  default_system: ""
  tool_format: "seed_oss"
  thinks: true
  thought: ["<seed:think>", "</seed:think>"]
smollm: {like: yi}
smollm2:
  like: smollm
  default_system: "You are a helpful AI assistant named SmolLM, trained by Hugging Face."
solar:
  system: "### System:\n{text}\n\n"
  user: "### User:\n{text}\n\n"
  header: "### Assistant:\n"
  assistant: "{text}"
  defers_eos: true
starchat: {like: phi, header: "<|assistant|>", replaces_eos: false}
telechat2:
  system: "<_system>{text}"
  user: "<_user>{text}"
  header: "<_bot>"
  default_system: "你是中国电信星辰语义大模型，英文名是TeleChat，你是由中电信人工智能科技有限公司和中国电信人工智能研究院（TeleAI）研发的人工智能助手。"
vicuna:
  user: "USER: {text}"
  header: " ASSISTANT:"
  default_system: "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, detailed, and polite answers to the user's questions."
video_llava: {like: vicuna}
xuanyuan:
  user: "Human: {text} "
  header: "Assistant:"
  default_system: "以下是用户和人工智能助手之间的对话。用户以Human开头，人工智能助手以Assistant开头，会对人类提出的问题给出有帮助、高质量、详细和礼貌的回答，并且总是拒绝参与与不道德、不安全、有争议、政治敏感等相关的话题、问题和指示。\n"
yi:
  system: "<|im_start|>system\n{text}<|im_end|>\n"
  user: "<|im_start|>user\n{text}<|im_end|>\n"
  header: "<|im_start|>assistant\n"
  assistant: "{text}<|im_end|>\n"
  special_tokens: ["<|im_end|>"]
yi_vl:
  user: "### Human: {text}\n"
  header: "### Assistant:"
  assistant: "{text}\n"
  default_system: "This is a chat between an inquisitive human and an AI assistant. Assume the role of the AI assistant. Read all the images carefully, and respond to the human's questions with informative, helpful, detailed and polite answers. 这是一个好奇的人类和一个人工智能助手之间的对话。假设你扮演这个AI助手的角色。仔细阅读所有的图像，并对人类的问题做出信息丰富、有帮助、详细的和礼貌的回答。\n\n"
  special_tokens: ["###"]
  defers_eos: true
youtu:
  prefix: "{bos}"
  user: "<|User|>{text}"
  header: "<|Assistant|>"
  assistant: "{text}<|end_of_text|>"
  call: "{text}"
  observation: "<tool_response>\n{text}\n</tool_response>"
  between_replies: "\n</tool_response>\n<tool_response>\n"
  thinks: true
  special_tokens: ["<|end_of_text|>"]
  replaces_eos: true
youtu_vl:
  system: "<|begin_of_text|>system\n{text}<|end_of_text|>\n"
  user: "<|begin_of_text|>user\n{text}<|end_of_text|>\n"
  header: "<|begin_of_text|>assistant\n"
  assistant: "{text}<|end_of_text|>\n"
  default_system: "You are a helpful assistant."
  special_tokens: ["<|end_of_text|>"]
zephyr:
  system: "<|system|>\n{text}{eos}"
  user: "<|user|>\n{text}{eos}"
  header: "<|assistant|>\n"
  default_system: "You are Zephyr, a helpful assistant."
