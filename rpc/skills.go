package rpc

import (
	"context"
	"encoding/json"
	"math"
	"path"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/runtime/skills"
)

var skillActions = map[string]action{
	actionChunk: host(call.fileChunk),

	"box_list_skills":          long(onSkills(skillCall.list)),
	"box_get_skill":            long(onSkills(skillCall.get)),
	"box_create_skill":         growing(onSkills(skillCall.create)),
	"box_update_skill":         onSkills(skillCall.update),
	"box_delete_skill":         onSkills(skillCall.delete),
	"box_scan_skill_directory": long(onSkills(skillCall.scan)),
	"box_list_skill_files":     long(onSkills(skillCall.listFiles)),
	"box_read_skill_file":      long(onSkills(skillCall.readFile)),
	"box_write_skill_file":     growing(onSkills(skillCall.writeFile)),
	"box_preview_skill_zip":    long(onZip(skillCall.preview)),
	"box_install_skill_zip":    growing(onZip(skillCall.install)),
}

// A skillCall is a request whose workspace's skills are open.
type skillCall struct{ store *skills.Store }

func onSkills[In, Out any](method func(skillCall, context.Context, *In) (Out, error)) action {
	return tenant(func(c call, ctx context.Context, in *In) (out Out, err error) {
		err = c.workspace.WithSkills(ctx, func(ctx context.Context, store *skills.Store) error {
			out, err = method(skillCall{store}, ctx, in)
			return err
		})
		return out, err
	})
}

// growing marks an action that adds files. A chat's tools can cause one.
func growing(a action) action {
	run := a.run
	a.run = func(ctx context.Context, c call, data []byte) (any, error) {
		if err := c.workspace.CheckSkillsDisk(); err != nil {
			return nil, err
		}
		return run(ctx, c, data)
	}
	return a
}

// onZip is [onSkills] for an action that consumes an upload, even if the action fails.
func onZip[Out any](method func(skillCall, context.Context, *zipRequest, skills.Upload) (Out, error)) action {
	return tenant(func(c call, ctx context.Context, in *zipRequest) (out Out, err error) {
		file, err := c.takeUpload(string(in.FileKey))
		if err != nil {
			return out, err
		}
		defer file.close()
		upload := skills.Upload{Zip: file.reader(), Filename: string(in.Filename), Subdir: string(in.Subdir), Suffix: in.Suffix.trimmed()}
		err = c.workspace.WithSkills(ctx, func(ctx context.Context, store *skills.Store) error {
			out, err = method(skillCall{store}, ctx, in, upload)
			return err
		})
		return out, err
	})
}

// An optionalText distinguishes an absent field from null, and is not trimmed. The text of null is "".
type optionalText struct {
	text *string // nil if absent
	null bool
}

func (o *optionalText) UnmarshalJSON(data []byte) error {
	o.text, o.null = new(string), data[0] == 'n'
	if data[0] == '"' {
		return json.Unmarshal(data, o.text)
	}
	return (*loose.String)(o.text).UnmarshalJSON(data)
}

func (o optionalText) String() string {
	if o.text == nil {
		return ""
	}
	return *o.text
}

func (o optionalText) trimmed() string { return strings.TrimSpace(o.String()) }

type skillReply struct {
	Name          string  `json:"name"`
	DisplayName   string  `json:"display_name"`
	Description   string  `json:"description"`
	Instructions  string  `json:"instructions"`
	PackageRoot   string  `json:"package_root"`
	EntryFile     string  `json:"entry_file"`
	PythonProject bool    `json:"python_project"`
	CreatedAt     string  `json:"created_at"`
	UpdatedAt     string  `json:"updated_at"`
	SourcePath    *string `json:"source_path,omitempty"` // in a preview
	Error         string  `json:"error,omitempty"`       // in a preview, for a skill that cannot be installed
}

func newSkillReply(s *skills.Skill) *skillReply {
	if s == nil {
		return nil
	}
	return &skillReply{s.Name, s.DisplayName, s.Description, s.Instructions, s.PackageRoot, s.EntryFile, s.PythonProject, fileTime(s.Created), fileTime(s.Updated), nil, ""}
}

// fileTime writes a time as Python's isoformat does.
func fileTime(t time.Time) string {
	return strings.Replace(t.UTC().Format("2006-01-02T15:04:05.000000-07:00"), ".000000", "", 1)
}

type oneSkill struct {
	Skill *skillReply `json:"skill"`
}

func wrapSkill(skill *skills.Skill, err error) (oneSkill, error) {
	return oneSkill{newSkillReply(skill)}, err
}

type manySkills struct {
	Skills []*skillReply `json:"skills"`
}

func wrapSkills(list []*skills.Skill, err error) (manySkills, error) {
	out := manySkills{[]*skillReply{}}
	for _, skill := range list {
		out.Skills = append(out.Skills, newSkillReply(skill))
	}
	return out, err
}

// A skillName is compared exactly, so it is not a [loose.String].
type skillName struct {
	Name string `json:"name"`
}

type skillRequest struct {
	skillName
	Skill struct {
		Name         loose.String `json:"name"`
		DisplayName  optionalText `json:"display_name"`
		Description  optionalText `json:"description"`
		Instructions optionalText `json:"instructions"`
		PackageRoot  optionalText `json:"package_root"`
	} `json:"skill"`
}

func (r *skillRequest) fields() skills.Fields {
	s := r.Skill
	return skills.Fields{
		Name: string(s.Name), PackageRoot: s.PackageRoot.trimmed(),
		DisplayName: s.DisplayName.text, Description: s.Description.text, Instructions: s.Instructions.text,
	}
}

func (c skillCall) list(ctx context.Context, _ *none) (manySkills, error) {
	return wrapSkills(c.store.List(ctx))
}

func (c skillCall) get(ctx context.Context, in *skillName) (oneSkill, error) {
	return wrapSkill(c.store.Get(ctx, in.Name))
}

func (c skillCall) create(ctx context.Context, in *skillRequest) (oneSkill, error) {
	if in.Skill.PackageRoot.null {
		return oneSkill{}, box.ErrInvalid.Errorf("skill.package_root must be text, or be left out")
	}
	return wrapSkill(c.store.Create(ctx, in.fields()))
}

func (c skillCall) update(ctx context.Context, in *skillRequest) (oneSkill, error) {
	return wrapSkill(c.store.Update(ctx, in.Name, in.fields()))
}

func (c skillCall) delete(ctx context.Context, in *skillName) (deleteReply, error) {
	return deleteReply{loose.String(in.Name)}, c.store.Delete(ctx, in.Name)
}

type skillFileRequest struct {
	skillName
	Path          loose.String `json:"path"`
	Content       optionalText `json:"content"`
	IncludeHidden loose.Bool   `json:"include_hidden"`
	MaxEntries    loose.Int    `json:"max_entries"`
}

func (r *skillFileRequest) setDefaults() { r.MaxEntries = 200 }

func (c skillCall) scan(ctx context.Context, in *skillFileRequest) (*skillReply, error) {
	skill, err := c.store.Scan(ctx, string(in.Path))
	return newSkillReply(skill), err
}

type skillDirReply struct {
	Skill     skillName    `json:"skill"`
	BasePath  string       `json:"base_path"`
	Entries   []skillEntry `json:"entries"`
	Truncated bool         `json:"truncated"`
}

type skillEntry struct {
	Path  string `json:"path"`
	Name  string `json:"name"`
	IsDir bool   `json:"is_dir"`
	Size  *int64 `json:"size"`
}

func (c skillCall) listFiles(ctx context.Context, in *skillFileRequest) (*skillDirReply, error) {
	if err := box.CheckRange("max_entries", int(in.MaxEntries), 1, math.MaxInt); err != nil {
		return nil, err
	}
	dir, err := c.store.ListFiles(ctx, in.Name, string(in.Path), bool(in.IncludeHidden), int(in.MaxEntries))
	if err != nil {
		return nil, err
	}
	out := &skillDirReply{in.skillName, dir.Path, []skillEntry{}, dir.Truncated}
	for _, file := range dir.Files {
		entry := skillEntry{Path: file.Path, Name: path.Base(file.Path), IsDir: file.IsDir}
		if !file.IsDir {
			entry.Size = &file.Size
		}
		out.Entries = append(out.Entries, entry)
	}
	return out, nil
}

type skillTextReply struct {
	Skill   skillName `json:"skill"`
	Path    string    `json:"path"`
	Content string    `json:"content"`
}

func (c skillCall) readFile(ctx context.Context, in *skillFileRequest) (*skillTextReply, error) {
	text, err := c.store.ReadFile(ctx, in.Name, string(in.Path))
	if err != nil {
		return nil, err
	}
	return &skillTextReply{in.skillName, text.Path, text.Content}, nil
}

type skillWriteReply struct {
	Skill   skillName `json:"skill"`
	Path    string    `json:"path"`
	Written int       `json:"bytes_written"`
}

func (c skillCall) writeFile(ctx context.Context, in *skillFileRequest) (skillWriteReply, error) {
	content := in.Content.String()
	written, err := c.store.WriteFile(ctx, in.Name, string(in.Path), content)
	return skillWriteReply{in.skillName, written, len(content)}, err
}

type zipRequest struct {
	FileKey     loose.String `json:"file_key"`
	Filename    loose.String `json:"filename"`
	Subdir      loose.String `json:"source_subdir"`
	Suffix      optionalText `json:"target_suffix"`
	SourcePaths []string     `json:"source_paths"`
	SourcePath  loose.String `json:"source_path"`
}

func (r *zipRequest) setDefaults() { r.Filename, r.Suffix.text = "skill.zip", new("upload") }

func (c skillCall) preview(ctx context.Context, _ *zipRequest, upload skills.Upload) (manySkills, error) {
	previews, err := c.store.Preview(ctx, upload)
	var out manySkills
	for _, preview := range previews {
		reply := newSkillReply(preview.Skill)
		reply.SourcePath = &preview.SourcePath
		if preview.Err != nil {
			reply.Error = preview.Description
		}
		out.Skills = append(out.Skills, reply)
	}
	return out, err
}

func (c skillCall) install(ctx context.Context, in *zipRequest, upload skills.Upload) (manySkills, error) {
	if in.SourcePath != "" {
		in.SourcePaths = append(in.SourcePaths, string(in.SourcePath))
	}
	return wrapSkills(c.store.Install(ctx, upload, in.SourcePaths))
}
