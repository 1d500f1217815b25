//go:build linux

package harness

func (d *Daemon) TenantRoot() string { return d.Dir + "/box/skills/tenants/" + Scope.Namespace() }

// SkillMounts returns what LangBot adds to every exec.
func (d *Daemon) SkillMounts() Fields {
	d.Helper()
	var reply struct {
		Skills []struct {
			Name string `json:"name"`
			Root string `json:"package_root"`
		} `json:"skills"`
	}
	d.Must("box_list_skills", Fields{}, &reply)
	mounts := []Fields{}
	for _, skill := range reply.Skills {
		mounts = append(mounts, Fields{"host_path": skill.Root, "mount_path": "/workspace/.skills/" + skill.Name})
	}
	return Fields{"extra_mounts": mounts}
}

// SkillsAt returns the extra mounts of the named skills, of which "open" is writable.
func (d *Daemon) SkillsAt(names ...string) Fields {
	mounts := []Fields{}
	for _, name := range names {
		dir, mode := d.Dir+"/box/"+name, map[bool]string{true: "rw", false: "ro"}[name == "open"]
		Shell(d, `mkdir -p "$1" && echo "$2" >"$1/SKILL.md" && chmod -R a+rwX "$1"`, dir, name)
		mounts = append(mounts, Fields{"host_path": dir, "mount_path": "/workspace/.skills/" + name, "mode": mode})
	}
	return Fields{"extra_mounts": mounts}
}
