import { setUpKey } from "./api.js";
import { setUpChat } from "./chat.js";
import { setText } from "./dom.js";
import { refreshStatus, setUpStatus } from "./status.js";

setText("base-url", new URL("v1", location.href).href);
setUpKey(refreshStatus);
setUpChat();
setUpStatus();
