import { Monitor, Moon, Sun } from "lucide-react";

import { Segments } from "../components/fields";
import { Store, useStore } from "../components/store";

const STORAGE_KEY = "sandmesh.theme";
const THEMES = [
  { value: "system", name: "As the system", icon: Monitor },
  { value: "light", name: "Light", icon: Sun },
  { value: "dark", name: "Dark", icon: Moon },
];
const theme = new Store("system");

function apply() {
  theme.set(localStorage.getItem(STORAGE_KEY) ?? "system");
  document.documentElement.dataset.theme = theme.get();
}
apply();
addEventListener("storage", apply);

export function ThemeChoice() {
  const choose = (chosen: string) => {
    localStorage.setItem(STORAGE_KEY, chosen);
    apply();
  };
  return <Segments label="Theme" value={useStore(theme)} options={THEMES} onChange={choose} />;
}
