import "./styles/index.css";

import { createRoot } from "react-dom/client";

import { watchArrivals } from "./login/arrival";
import { App } from "./shell/App";

watchArrivals();
createRoot(document.getElementById("root") as HTMLElement).render(<App />);
