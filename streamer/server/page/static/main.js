// The page's entry. State is in two modules, which fire "change" events:
//   chats.js   the conversations. store.js keeps them, and answering.js fills in their answers
//   server.js  whether the server is ready, and its latest figures. api.js makes the requests
// The other modules each draw one part of index.html. All text reaches the page as text nodes.

import "./panels.js";
import "./settings.js";
import "./status.js";
import "./meters.js";
import "./map.js";
import "./list.js";
import "./transcript.js";
import "./composer.js";
import { loadChats } from "./chats.js";
import { poll } from "./server.js";

poll();
loadChats();
